"""The transition of AlphaFold's blocks: a norm and a two-layer perceptron."""
