"""Finds what breaks in 16 bits, and the smallest change of policy that mends it."""
