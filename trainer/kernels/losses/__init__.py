"""The losses' kernels, for each kind of device."""
