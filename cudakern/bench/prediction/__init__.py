"""Benchmarks of whole structure predictions by Boltz-2, Protenix and OpenFold3."""
