"""The optimizers' kernels, for each kind of device."""
