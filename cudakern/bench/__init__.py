"""Benchmarks beside the peer that a user would otherwise call; see docs/benchmarks.md."""
