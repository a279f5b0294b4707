"""What algorithms are built on: `Trainer`, its two kinds, and the factory that makes them."""
