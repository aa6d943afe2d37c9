defaults:
  - train
  - _self_

checkpoint: null          # a run folder or checkpoint: its weights and config, under the overrides given here

diagnose:
  batches: 2
  trials: 60              # the most policies that the search tries before it falls back on fp32
  timed_steps: 5          # for each level in the comparison; 0 leaves the comparison out
  autocast: null          # also time torch.autocast; null: unless the CPU would take minutes over it
