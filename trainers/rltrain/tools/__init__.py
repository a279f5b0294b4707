"""What is done with a trained run: play, export, inspect and plot it."""
