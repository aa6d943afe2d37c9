defaults:
  - _common
  - _self_

name: custom
_target_: ???             # such as torch.optim.Adamax; called with the parameter groups, lr and args
args: {}
lr: 0.001
weight_decay: null        # null: the optimizer's own default
