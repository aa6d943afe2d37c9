"""Training. Start at `fit.py`, which takes a config, and at `loop.py` and `step.py`, which do the work."""
