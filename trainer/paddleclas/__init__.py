"""Converts PaddleClas configs to ours."""
