defaults:
  - _common
  - _self_

source: small_cnn
width: 32
dropout: 0.1
