# A pretrained ResNet-18 on the table that examples/elpv_table.py writes. See docs/results.md.
defaults:
  - train
  - override data: list
  - override model: resnet18
  - _self_

data:
  root: .
  train_list: cells.csv
  columns: {path: path, label: grade, split: split}
  image_size: 128
  train_transforms: [resize, flip]
  eval_transforms: [resize]
model:
  pretrained: true
train:
  epochs: 5
  batch_size: 32
optimizer:
  lr: 0.001
schedule:
  warmup_epochs: 0.5
eval:
  metrics: [f1, recall]
  monitor: f1
