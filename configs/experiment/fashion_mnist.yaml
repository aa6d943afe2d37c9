# @package _global_
defaults:
  - override /data: fashion_mnist

train:
  epochs: 5
  batch_size: 128
  log_every: 100
optimizer:
  lr: 0.004
schedule:
  warmup_epochs: 0.5
loss:
  label_smoothing: 0.1
