defaults:
  - _common
  - _self_

source: custom
_target_: ???             # pkg.factory, called with num_classes, in_chans and args
args: {}
