"""Known blocks: modules of model libraries whose `forward` is written here as a list of steps."""
