#!/bin/sh
# Rewrites docs/results/CARD/ on this GPU:
#
#     tools/results.sh CARD [matmul] [trimul] [training] [conv] [cnn] [pointwise] [runtime]
#         [portable] [ARGUMENTS OF THE SENTENCE EXAMPLE...]
#
# Without a family it runs all but portable, which on Hopper needs a build for "8.6+PTX" alone.
# trimul and training, its backward pass, need cuEquivariance; the examples need transformers; and
# cnn needs torchvision, timm and scikit-image. RESNET18_WEIGHTS may name a file, for a host with no
# network.
set -eu
folder=docs/results/${1:?"name the card's folder, as in: make results CARD=h200"}
shift
usual="matmul trimul training conv cnn pointwise runtime" families=
while :; do
    case ${1:--} in -*) break ;; esac
    case " $usual portable " in
    *" $1 "*) families="$families $1" && shift ;;
    *) echo "no family is named '$1'; there are: $usual portable" >&2 && exit 2 ;;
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

sanitize() { # tool, program, its arguments
    tool=$1 program=$2 && shift 2
    step compute-sanitizer --tool "$tool" --error-exitcode 1 "$python" -m "tests.gpu.$program" "$@"
}

matmul() {
    step "$python" -m cudakern bench 'gemm*' quantize 'llama-block*' selection host --each "$folder"
    sanitize memcheck launch_all > "$folder/memcheck.txt"
    sanitize memcheck launch_rows > "$folder/rows-memcheck.txt"
    step "$python" examples/sentence_embeddings.py --json "$folder/sentence-embeddings.json" "$@"
}

trimul() {
    step "$python" -m cudakern bench trimul 'trimul-[!t]*' --each "$folder"
    sanitize memcheck launch_trimul > "$folder/trimul-memcheck.txt"
    sanitize racecheck launch_trimul > "$folder/trimul-racecheck.txt"
    step "$python" examples/esmfold2_pair_stack.py --json "$folder/esmfold2-pair-stack.json"
}

training() {
    step "$python" -m cudakern bench 'trimul-training*' --each "$folder"
    sanitize memcheck launch_trimul_grad > "$folder/trimul-training-memcheck.txt"
    sanitize racecheck launch_trimul_grad > "$folder/trimul-training-racecheck.txt"
    step "$python" examples/esmfold2_training.py --json "$folder/esmfold2-training.json"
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
    step "$python" examples/own_kernel.py > "$folder/own-kernel.txt"
}

portable() {
    step "$python" -m cudakern bench gemm gemm-int8 conv conv-backward trimul-eager --each "$folder"
    for check in memcheck racecheck; do
        sanitize $check launch_all 0 1 sm80 > "$folder/$check.txt"
        sanitize $check launch_conv 0 1 sm80 > "$folder/conv-$check.txt"
        sanitize $check launch_trimul sm80 > "$folder/trimul-$check.txt"
    done
}

for family in ${families:-$usual}; do
    "$family" "$@"
done
exit $status
