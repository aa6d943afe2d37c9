defaults:
  - _common
  - _self_

name: cross_entropy
