"""From a loss to new weights: the optimizer, the compiler, and gradient sync."""
