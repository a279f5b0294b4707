"""What a run shows: stats, TensorBoard, the terminal and timers."""
