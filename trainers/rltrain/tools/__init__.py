"""Tools that play, export, inspect and plot a trained run."""
