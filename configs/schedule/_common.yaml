warmup_epochs: 0.0
warmup_steps: null        # replaces warmup_epochs
warmup_start_lr: 0.0
by_epoch: false           # change the rate only when an epoch starts
