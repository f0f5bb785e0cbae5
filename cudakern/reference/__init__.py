"""Each op in plain PyTorch. CPU tensors run these."""
