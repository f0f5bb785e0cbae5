"""The benchmarks of the small ops."""
