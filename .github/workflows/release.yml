name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: write

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: The tag is the version
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" cudakern/__init__.py
      # One job, so that the kernels are compiled once.
      - run: make wheel PYTHONS="3.10 3.11 3.12 3.13 3.14 3.15"
      - name: Each wheel is under 20 MB
        run: test -z "$(find dist -size +19999999c)"
      - run: tools/installs.sh wheel
        env:
          PIP_NO_CACHE_DIR: "1" # the runner's disk holds one PyTorch, and little else
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
