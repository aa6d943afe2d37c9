# @package _global_
# A pretrained ResNet-18 with a new head, on data.root/train/CLASS/*.
defaults:
  - override /data: folder
  - override /model: resnet18

model:
  pretrained: true
optimizer:
  lr: 0.001
schedule:
  warmup_epochs: 0.5
