defaults:
  - _common
  - _self_

name: custom
_target_: ???             # pkg.factory, called with split (train or val) and args
args: {}
channels: 3               # 1 makes the images grey
multilabel: false         # true: a label is a row with a 0 or 1 for each class
train_transforms:         # nothing is cut off or mirrored; add {name: flip} if left and right mean the same
  - {name: random_zoom}
eval_transforms:
  - {name: resize}
