"""Stats writers for experiment trackers. Each needs the package extra of the same name."""
