"""The private names of torch, Hydra and Python that we use, which tie us to particular versions."""
