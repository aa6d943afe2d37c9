defaults:
  - _common
  - _self_

name: custom
_target_: ???             # a torch scheduler, or a pkg.factory that returns a function from a step to its rate
args: {}
