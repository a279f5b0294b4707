"""Collects experience in other threads and processes, locally or on Ray, and connects the ranks under torchrun."""
