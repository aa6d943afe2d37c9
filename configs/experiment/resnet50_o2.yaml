# @package _global_
# The recipe of resnet50_o1, with the weights stored in 16 bits too. Not trained to the end.
defaults:
  - resnet50_o1
  - _self_

amp:
  level: O2
