"""Model factories and pretrained weights."""
