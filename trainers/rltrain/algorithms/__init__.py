"""The trainer base classes, then one file per algorithm."""
