"""Reports training progress to the terminal, TensorBoard and experiment trackers."""
