#!/bin/sh
# Rewrites docs/results/ on this GPU. Arguments go to the example.
set -eu
python=${PYTHON:-python3}
# An empty cache, so that the figures are those of a new install.
CUDAKERN_CACHE_DIR=$(mktemp -d)
export CUDAKERN_CACHE_DIR
trap 'rm -rf "$CUDAKERN_CACHE_DIR"' EXIT

for suite in gemm gemm-backward gemm-models gemm-unseen selection host; do
    "$python" -m cudakern bench "$suite" --json "docs/results/$suite.json"
done
compute-sanitizer --tool memcheck --error-exitcode 1 "$python" -m tests.gpu.launch_all \
    > docs/results/memcheck.txt
"$python" examples/sentence_embeddings.py --json docs/results/sentence-embeddings.json "$@"
