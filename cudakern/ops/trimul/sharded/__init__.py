"""`trimul` on a DTensor. Only a call with one imports this, since PyTorch's part loads slowly."""
