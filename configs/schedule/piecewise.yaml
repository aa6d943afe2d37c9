defaults:
  - _common
  - _self_

name: piecewise
milestones: [30, 60, 90]  # epochs, counted from the end of the warm-up
gamma: 0.1
factors: null             # instead of gamma: the multiple of optimizer.lr after each milestone
