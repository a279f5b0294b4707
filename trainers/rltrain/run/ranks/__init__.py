"""Data-parallel training: each rank fills its own buffer, and all ranks synchronize to take the same updates."""
