"""Adapters that give every kind of environment the same interface. Nothing here imports torch."""
