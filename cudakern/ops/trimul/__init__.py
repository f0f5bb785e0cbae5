"""`trimul`: the op, the stages of its backward pass, and its form for several GPUs."""
