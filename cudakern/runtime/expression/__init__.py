"""The expressions of `pointwise`. One tree gives CUDA code, PyTorch calls and derivatives."""
