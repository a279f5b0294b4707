"""The training loop and all that it reads and writes."""
