"""The PyTorch ops. `operator.py` and `launch.py` serve them all; each family has a module."""
