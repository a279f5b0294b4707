"""The trainer's side of Unity's ML-Agents protocol."""
