#!/bin/sh
# Runs every variant under compute-sanitizer's memcheck. Arguments go to pytest.
# Without PyTorch's caching allocator each tensor is its own allocation, so overruns show.
set -eu
PYTORCH_NO_CUDA_MEMORY_CACHING=1 exec compute-sanitizer --tool memcheck --error-exitcode 1 \
    --target-processes all --kernel-name kns=cudakern \
    "${PYTHON:-python3}" -m pytest -q -n auto --maxprocesses 12 tests/gpu/test_variants.py "$@"
