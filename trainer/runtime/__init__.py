"""What the other packages need of the machine and the process."""
