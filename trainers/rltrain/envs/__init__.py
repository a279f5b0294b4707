"""Adapters that make every kind of environment look alike. Nothing here imports torch."""
