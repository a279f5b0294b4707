"""ML-Agents' YAML, read into frozen attrs classes."""
