"""Norm layers that read and write 16 bits."""
