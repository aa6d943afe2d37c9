"""ampclas: image classifiers with per-operator control of mixed precision.

`trainer.amp`, `trainer.losses` and `trainer.optim` work in any training loop. Nothing is imported
here, so that the command line can report a mistake before torch has loaded.
"""
