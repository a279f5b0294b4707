"""The folder of a run: checkpoints, resuming, and starting from another run."""
