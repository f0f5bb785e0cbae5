#!/bin/sh
# Rewrites docs/results/CARD/ on this GPU. Further arguments go to the example.
set -eu
folder=docs/results/${1:?"name the card's folder, as in: make results CARD=h200"}
shift
mkdir -p "$folder"
python=${PYTHON:-python3}
# An empty cache, so that the figures are those of a new install.
CUDAKERN_CACHE_DIR=$(mktemp -d)
export CUDAKERN_CACHE_DIR
trap 'rm -rf "$CUDAKERN_CACHE_DIR"' EXIT

for suite in gemm gemm-backward gemm-models gemm-unseen selection host; do
    "$python" -m cudakern bench "$suite" --json "$folder/$suite.json"
done
compute-sanitizer --tool memcheck --error-exitcode 1 "$python" -m tests.gpu.launch_all \
    > "$folder/memcheck.txt"
"$python" examples/sentence_embeddings.py --json "$folder/sentence-embeddings.json" "$@"
