# @package _global_
# A pretrained ResNet-18 with a new head, on data.root/train/CLASS/*.
defaults:
  - override /data: folder
  - override /model: resnet18

model:
  pretrained: true
optimizer:
  lr: 0.001
  head_lr_multiplier: auto  # the head starts from random weights, so it has the furthest to go
schedule:
  warmup_epochs: 0.5
