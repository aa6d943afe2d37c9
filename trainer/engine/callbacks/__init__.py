"""What happens beside the steps and evaluations of a run."""
