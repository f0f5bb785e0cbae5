"""The cases and suites of matrix products, and of the layers that are built on them."""
