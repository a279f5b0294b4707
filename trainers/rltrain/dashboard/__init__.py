"""The live page. It needs the `dashboard` extra."""
