"""A web page for watching and controlling a run. It needs the `dashboard` extra."""
