defaults:
  - _common
  - _self_

name: custom
_target_: ???             # pkg.factory, called with split (train or val) and args
args: {}
channels: 3               # 1 makes the images grey
multilabel: false         # true: a label is a row with a 0 or 1 for each class
train_transforms:
  - {name: random_resized_crop, scale: [0.5, 1.0]}
  - {name: flip}
eval_transforms:
  - {name: center_crop, fraction: 0.875}
