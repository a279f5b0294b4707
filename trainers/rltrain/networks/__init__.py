"""Encoders, memory, action heads, the policy and critics."""
