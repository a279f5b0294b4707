"""Demonstrations: reading and writing them, and the buffer that imitation learns from."""
