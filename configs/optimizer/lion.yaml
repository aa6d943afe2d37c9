defaults:
  - timm
  - _self_

algorithm: lion
lr: 0.0003                # smaller than for AdamW, with a larger decay
weight_decay: 0.3
