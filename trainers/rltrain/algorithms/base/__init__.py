"""The base classes of all algorithms, and the code that builds a trainer and places it on the hardware."""
