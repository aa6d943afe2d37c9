defaults:
  - _common
  - _self_

name: custom
_target_: ???             # pkg.factory, which gives a function from a step to its rate; or a torch scheduler
args: {}
