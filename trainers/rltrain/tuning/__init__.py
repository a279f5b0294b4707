"""`rltrain tune`: hyperparameter search on Optuna."""
