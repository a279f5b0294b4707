"""A training run: its plan, its loop, and the hooks on that."""
