# Another name for momentum.
defaults:
  - momentum
