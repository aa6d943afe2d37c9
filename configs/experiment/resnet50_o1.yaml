# @package _global_
# ResNet-50 on ImageNet's list files, with the settings of the ResNet paper. Not trained to the end.
defaults:
  - override /data: list
  - override /model: resnet50
  - override /optimizer: momentum
  - override /schedule: piecewise

amp:
  level: O1
data:
  val_list: val_list.txt
  train_transforms:
    - {name: random_resized_crop}
    - {name: flip}
  eval_transforms:
    - {name: center_crop, fraction: 0.875}
train:
  epochs: 120
  batch_size: 256
optimizer:
  lr: 0.1
  decay_norms_and_biases: true
