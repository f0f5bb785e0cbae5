"""The trimul family's benchmarks. The peers are cuEquivariance and eager PyTorch."""
