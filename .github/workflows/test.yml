name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # Its glibc suits CUDA 13.0. There is no GPU, so the variants are compiled but not run.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/cudakern/objects
          key: objects-${{ hashFiles('cudakern/csrc/**', 'generated/**', 'builder/**') }}
          restore-keys: objects-
      - run: make test CUDAKERN_VARIANTS=all CUDAKERN_ARCHS="8.6 9.0+PTX"

  installs:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: tools/installs.sh
        env:
          CUDAKERN_ARCHS: "9.0"
          CUDAKERN_VARIANTS: starter
          PIP_NO_CACHE_DIR: "1" # the runner's disk holds one PyTorch, and little else
