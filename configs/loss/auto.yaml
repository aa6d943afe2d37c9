defaults:
  - _common
  - _self_

name: auto                # cross_entropy, or bce for multi-label data
