# @package _global_
# Not trained to the end.
defaults:
  - resnet50_o1
  - _self_

amp:
  level: O2
