"""What `check_data` finds out about a data set."""
