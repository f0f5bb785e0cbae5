"""Chooses a variant and its arguments for a problem. Nothing here knows an op family."""
