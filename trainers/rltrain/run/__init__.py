"""A training run: its plan, its loop, and the hooks that the loop calls."""
