"""Sampling and learning in other threads and processes, here or on Ray, and gradient sync under torchrun."""
