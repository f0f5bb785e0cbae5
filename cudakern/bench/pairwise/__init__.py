"""Benchmarks of triangle attention, the transition, `pair_bias`, and whole folding blocks."""
