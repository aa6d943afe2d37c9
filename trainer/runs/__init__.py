"""Runs as they are stored: the checkpoint format, the folders, and the one way to open a run."""
