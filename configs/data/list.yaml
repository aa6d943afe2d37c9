defaults:
  - _common
  - _self_

name: list
root: ???
channels: 3               # 1 reads the images as grey
val_fraction: 0.1         # held out when there is no validation set
split_seed: 0
max_unreadable: 0.01      # the share of training images that may be skipped; 0 allows none
fast_decode: true         # for a first random_resized_crop: decode large JPEG files at a reduced size
train_transforms:
  - {name: random_resized_crop, scale: [0.5, 1.0]}
  - {name: flip}
eval_transforms:
  - {name: center_crop, fraction: 0.875}
train_list: train_list.txt  # lines of `path label`, with paths relative to root
val_list: null
val_root: null            # the folder that val_list's paths start from; null: root
multilabel: false         # lines of `path<TAB>0,1,0`
delimiter: null           # null: a tab or spaces
class_names: null         # a file with lines such as `0 tench, Tinca tinca`
num_classes: null         # null: from class_names, or else the highest label
