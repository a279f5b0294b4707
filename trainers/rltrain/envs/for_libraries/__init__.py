"""Presents a Unity scene through the APIs of Gymnasium, PettingZoo and Stable-Baselines3."""
