defaults:
  - _common
  - _self_

name: timm
algorithm: ???            # any of timm.optim.list_optimizers(), such as adopt
args: {}                  # as in optimizer.args.eps=1e-6
lr: 0.001
weight_decay: 0.0
