defaults:
  - _common
  - _self_

name: cosine
min_lr: 0.0
