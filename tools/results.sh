#!/bin/sh
# Measures all that the docs publish on this GPU, into docs/results/CARD/:
#
#     tools/results.sh CARD [kernels] [models] [checks]
#
# kernels and models are the two halves of the published set, and each must stay under ten minutes
# on an H200. Both need cuEquivariance. kernels also needs torchvision, and models needs transformers
# and `make .venv/models`. checks runs the fuzzer and the sanitizers. Without a part it runs all three.
set -eu
folder=docs/results/${1:?"name the card's folder, as in: make results CARD=h200"}
shift
parts="kernels models checks"
for part; do
    case " $parts " in
    *" $part "*) ;;
    *) echo "no part is named '$part'; there are: $parts" >&2 && exit 2 ;;
    esac
done
mkdir -p "$folder"
python=${PYTHON:-python3}
# An empty cache, so that the figures are those of a new install.
CUDAKERN_CACHE_DIR=$(mktemp -d)
export CUDAKERN_CACHE_DIR
trap 'rm -rf "$CUDAKERN_CACHE_DIR"' EXIT

# A step that fails spoils the exit status, and the others still run.
status=0
step() {
    "$@" || { status=1 && echo "failed: $*" >&2; }
}

# Whole programs get a process of their own, as a user's have.
kernels() {
    step "$python" -m cudakern bench \
        host survey-gemm survey-gemm-uneven gemm gemm-gelu gemm-gated gemm-ragged \
        gemm-int8 gemm-fp8 gemm-fp32 gemm-grouped \
        survey-conv conv conv-backward conv-batch-norm conv-nchw conv-nchw-backward \
        conv-grouped-more batch-norm batch-norm-small small-ops \
        survey-trimul trimul trimul-more trimul-training trimul-memory \
        attention attention-training transition --each "$folder"
    step "$python" -m cudakern bench programs-cnn --each "$folder"
}

# The first protein comes first, while the process has loaded none of our kernels.
models() {
    step env PYTHONPATH=".venv/models${PYTHONPATH:+:$PYTHONPATH}" "$python" -m cudakern bench \
        prediction-first prediction msa-module pairformer pairformer-memory \
        pairformer-training pairformer-training-memory --each "$folder"
    step "$python" -m cudakern bench programs-transformer --each "$folder"
}

checks() {
    step "$python" -m tests.fuzz --repeats 1000 --json "$folder/fuzz.json"
    step "$python" -m tests.gpu.sanitize --json "$folder/sanitizers.json"
}

for part in ${*:-$parts}; do
    "$part"
done
exit $status
