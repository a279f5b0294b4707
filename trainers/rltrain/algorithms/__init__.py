"""One file for each algorithm. Their hyperparameters are in `settings`."""
