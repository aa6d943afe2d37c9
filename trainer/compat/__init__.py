"""What ties us to particular versions: private names of torch and Hydra, and our own released names."""
