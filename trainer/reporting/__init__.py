"""Progress, metrics files, plots and sweep tables."""
