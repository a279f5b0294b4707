"""Writes policies as ONNX models for Unity, and reads such models back."""
