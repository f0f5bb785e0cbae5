#!/bin/sh
# Rewrites docs/results/CARD/ on this GPU:
#
#     tools/results.sh CARD [matmul] [trimul] [conv] [cnn] [pointwise] [runtime]
#         [ARGUMENTS OF THE SENTENCE EXAMPLE...]
#
# Without a family it runs them all. The examples need transformers, trimul cuEquivariance, and cnn
# torchvision, timm and scikit-image. RESNET18_WEIGHTS may name a file, for a host with no network.
set -eu
folder=docs/results/${1:?"name the card's folder, as in: make results CARD=h200"}
shift
families=
while :; do
    case ${1:--} in
    matmul | trimul | conv | cnn | pointwise | runtime) families="$families $1" && shift ;;
    -*) break ;;
    *) echo "no family is named '$1'; there are matmul, trimul, pointwise, runtime, conv and cnn" >&2 && exit 2 ;;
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

sanitize() { # tool, program
    step compute-sanitizer --tool "$1" --error-exitcode 1 "$python" -m "tests.gpu.$2"
}

matmul() {
    step "$python" -m cudakern bench 'gemm*' quantize 'llama-block*' selection host --each "$folder"
    sanitize memcheck launch_all > "$folder/memcheck.txt"
    sanitize memcheck launch_rows > "$folder/rows-memcheck.txt"
    step "$python" examples/sentence_embeddings.py --json "$folder/sentence-embeddings.json" "$@"
}

trimul() {
    step "$python" -m cudakern bench 'trimul*' --each "$folder"
    sanitize memcheck launch_trimul > "$folder/trimul-memcheck.txt"
    sanitize racecheck launch_trimul > "$folder/trimul-racecheck.txt"
    step "$python" examples/esmfold2_pair_stack.py --json "$folder/esmfold2-pair-stack.json"
}

conv() {
    step "$python" -m cudakern bench 'conv*' batch-norm max-pool --each "$folder"
    sanitize memcheck launch_conv > "$folder/conv-memcheck.txt"
    sanitize racecheck launch_conv > "$folder/conv-racecheck.txt"
}

cnn() {
    step "$python" -m cudakern bench 'cnn*' --each "$folder"
    step "$python" examples/resnet18_labels.py --json "$folder/resnet18-labels.json" \
        ${RESNET18_WEIGHTS:+--weights "$RESNET18_WEIGHTS"}
    step "$python" examples/resnet18_training.py --json "$folder/resnet18-training.json"
}

pointwise() {
    step "$python" -m cudakern bench 'small-ops*' --each "$folder"
    sanitize memcheck launch_pointwise > "$folder/pointwise-memcheck.txt"
}

runtime() {
    step "$python" -m cudakern bench 'runtime*' --each "$folder"
    sanitize memcheck launch_runtime > "$folder/runtime-memcheck.txt"
}

for family in ${families:-matmul trimul conv cnn pointwise runtime}; do
    "$family" "$@"
done
exit $status
