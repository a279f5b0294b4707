"""Finds out why a behavior is not learning, from its scene and from its learning curves."""
