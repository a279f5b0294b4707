"""Buffers of linked rows, and the batches drawn from them."""
