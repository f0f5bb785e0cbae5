"""The ops of the MSA module, composed of `pair_bias`'s projection and of matrix products."""
