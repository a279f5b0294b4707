"""Says why a behavior is not learning: faults of its scene, and of the course of its training."""
