defaults:
  - _common
  - _self_

name: list
root: ???
channels: 3               # 1 reads the images as grey
val_fraction: 0.1         # held out when there is no validation set; 0: train on everything
split_seed: 0
max_unreadable: 0.01      # the share of training images that may be skipped; 0 allows none
fast_decode: true         # in training, decode large JPEG files at a reduced size
train_transforms:         # nothing is cut off or mirrored; add {name: flip} if left and right mean the same
  - {name: random_zoom}
eval_transforms:
  - {name: resize}
train_list: train_list.txt  # lines of `path label`, with paths relative to root
val_list: null            # null: val_fraction of the training images are held out
val_root: null            # the folder that val_list's paths start from; null: root, or the list's folder
test_list: null           # scored only by eval split=test
test_root: null           # as val_root
exclude: []               # globs of paths below root to leave out, as in [*.png]
where: null               # keep the rows with these values, as in {view:[AP,PA]}
label_map: null           # rename or merge labels, as in {Crack:crack,unsure:null}; null drops the row
conflicts: refuse         # for an image with two different labels; drop leaves it out, keep uses each row
columns:                  # each by its name in the header, or by its number from 0
  path: null
  label: null             # for multi-label data, a column of tags, or [a column for each class]
  group: null             # images of one group, such as a patient, stay on one side of a hold-out
  split: null             # holds train, val or test; null: such a column is found; false: none is used
blank_groups: refuse      # above: a blank cell has the group of the row above; alone: it has no group
group_spellings: refuse   # for groups such as P3 and p3: join or keep them
header: null              # null: there is one if a column is given by name
suffix: ''                # added to each path, such as .jpg
encoding: null            # such as cp1252 or gbk; null: UTF-8, or UTF-16 with its byte-order mark
tag_separator: null       # between the tags in one cell; null: spaces
first_label: 0            # 1 if numbered labels count from 1
multilabel: false         # lines of `path<TAB>0,1,0`
delimiter: null           # null: a tab, spaces, a comma, a semicolon or a bar
class_names: null         # a file with lines such as `0 tench, Tinca tinca`
class_names_skip: null    # the lines of titles that start that file; null: worked out
num_classes: null         # null: from class_names, or else the highest label
