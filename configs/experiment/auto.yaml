# @package _global_
# Chooses a pretrained model and an image size for data.root, and trains it, all within train.minutes.
defaults:
  - override /data: folder
  - override /model: timm

auto:
  models:                 # timm's names, in families from small to large; []: only the `model` section
    - [convnext_tiny.fb_in22k]
    - [vit_small_patch14_dinov2.lvd142m, vit_base_patch14_dinov2.lvd142m]
  fallbacks:              # the first that can be had, if none of those can
    - resnet18.a1_in1k
    - resnet50.a1_in1k
  fine_tune: null         # null: with enough images and time, or if you set train.epochs or train.max_steps
model:
  name: convnext_tiny.fb_in22k
  pretrained: true
train:
  minutes: 5
  fill_minutes: false
  fit_head: true
  epochs: 20
  batch_size: 32
optimizer:
  lr: 0.0001
  layer_decay: 0.9
  clip_norm: 1.0
schedule:
  warmup_steps: 10
