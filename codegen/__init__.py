"""Turns `templates/` into `generated/`. Run it as `python -m codegen`."""
