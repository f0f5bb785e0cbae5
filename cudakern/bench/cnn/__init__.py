"""Whole convolutional networks, before and after `accelerate`."""
