# @package _global_
# A pretrained ResNet-18 on list files with lines of `path<TAB>0,1,0`. Not trained on a public data set.
defaults:
  - override /data: list
  - override /model: resnet18
  - override /loss: bce

data:
  multilabel: true
model:
  pretrained: true
optimizer:
  lr: 0.001
schedule:
  warmup_epochs: 0.5
