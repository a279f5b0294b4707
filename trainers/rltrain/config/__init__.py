"""Reads ML-Agents' YAML configs into frozen attrs classes."""
