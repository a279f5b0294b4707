"""Models for Unity."""
