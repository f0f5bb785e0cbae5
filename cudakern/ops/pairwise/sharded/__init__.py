"""Ops on DTensors. Only a call with one imports these, since PyTorch's part loads slowly."""
