"""The checkpoint format, resuming, and a run's folder."""
