"""All that happens in a run besides sampling and learning. One feature to a file."""
