defaults:
  - _common
  - _self_

name: digits
