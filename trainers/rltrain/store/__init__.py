"""A run's folder: its layout, the checkpoint format, saving and loading."""
