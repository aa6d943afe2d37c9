"""Data sets, image pipelines and the order of batches."""
