defaults:
  - _common
  - _self_

name: folder
root: ???
class_depth: null         # which folder names the class: a depth from 1, or leaf; null: 1, unless in doubt
class_pattern: null       # a regular expression on the path below root, whose first group is the class
exclude: []               # globs of paths below root to leave out, as in [*.png]
label_map: null           # rename or merge classes, as in {Crack:crack,unsure:null}; null drops the images
channels: 3               # 1 reads the images as grey
val_fraction: 0.1         # held out when there is no validation set; 0: train on everything
split_seed: 0
max_unreadable: 0.01      # the share of training images that may be skipped; 0 allows none
fast_decode: true         # in training, decode large JPEG files at a reduced size
train_transforms:         # nothing is cut off or mirrored; add {name: flip} if left and right mean the same
  - {name: random_zoom}
eval_transforms:
  - {name: resize}
