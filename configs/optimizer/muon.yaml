defaults:
  - timm
  - _self_

algorithm: muon
lr: 0.002
weight_decay: 0.05
