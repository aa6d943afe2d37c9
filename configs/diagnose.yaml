defaults:
  - train
  - _self_

checkpoint: null          # a run folder or checkpoint to diagnose, with your overrides; null: fresh weights

diagnose:
  batches: 2              # how many of the first training batches to run
  trials: 60              # how many fixes to try before falling back on fp32
  timed_steps: 5          # steps to time at each precision level; 0 leaves that comparison out
  autocast: null          # also time torch.autocast; null: yes, except on a CPU where that takes minutes
