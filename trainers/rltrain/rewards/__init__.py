"""Reward signals."""
