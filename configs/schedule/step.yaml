defaults:
  - _common
  - _self_

name: step
step_epochs: 30           # counted from the end of the warm-up
gamma: 0.1
