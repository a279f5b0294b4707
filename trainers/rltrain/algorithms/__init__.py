"""One file for each algorithm. Their settings classes are in `hyperparameters`."""
