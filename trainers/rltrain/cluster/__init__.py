"""Collecting and learning in more than one process."""
