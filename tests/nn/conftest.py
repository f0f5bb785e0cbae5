import tests.nn.cpu_torchvision  # noqa: F401
