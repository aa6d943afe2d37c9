# @package _global_
# ViT-S/16 on ImageNet's list files, with settings after DeiT's. Not trained to the end.
defaults:
  - override /data: list
  - override /model: vit_small

data:
  val_list: val_list.txt
  train_transforms:
    - {name: random_resized_crop, interpolation: bicubic}
    - {name: flip}
    - {name: rand_augment, interpolation: bicubic}
    - {name: random_erasing}
  eval_transforms:
    - {name: center_crop, interpolation: bicubic}
  mix:
    mixup_alpha: 0.8
    cutmix_alpha: 1.0
model:
  args:
    drop_path_rate: 0.1
amp:
  master_grad: true
train:
  epochs: 300
  batch_size: 256
  accumulate: 4
loss:
  label_smoothing: 0.1
optimizer:
  lr: 0.001
  no_decay: [cls_token, pos_embed]
schedule:
  warmup_epochs: 5
  warmup_start_lr: 1.0e-6
  min_lr: 1.0e-5
