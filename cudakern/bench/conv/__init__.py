"""The cases and suites of convolutions, and of the batch norms and pools around them."""
