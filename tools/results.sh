#!/bin/sh
# Rewrites docs/results/CARD/ on this GPU:
#
#     tools/results.sh CARD [matmul] [trimul] [training] [pairformer] [prediction] [conv] [cnn]
#         [pointwise] [runtime] [survey] [checks] [portable] [ARGUMENTS OF THE SENTENCE EXAMPLE...]
#
# Without a family it runs all but portable, which on Hopper needs a build for "8.6+PTX" alone.
# trimul, training (its backward pass), pairformer, prediction and survey need cuEquivariance;
# pairformer and prediction also need `make .venv/models`; the examples need transformers; and cnn
# needs torchvision, timm and scikit-image. checks runs the fuzzer and the sanitizers.
# RESNET18_WEIGHTS may name a file, for a host with no network.
set -eu
folder=docs/results/${1:?"name the card's folder, as in: make results CARD=h200"}
shift
usual="matmul trimul training pairformer prediction conv cnn pointwise runtime survey checks" families=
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

with_models() {
    step env PYTHONPATH=".venv/models${PYTHONPATH:+:$PYTHONPATH}" "$python" "$@"
}

matmul() {
    step "$python" -m cudakern bench 'gemm*' quantize 'llama-block*' selection host --each "$folder"
    step "$python" examples/sentence_embeddings.py --json "$folder/sentence-embeddings.json" "$@"
}

trimul() {
    step "$python" -m cudakern bench trimul 'trimul-[!t]*' --each "$folder"
    step "$python" examples/esmfold2_pair_stack.py --json "$folder/esmfold2-pair-stack.json"
}

training() {
    step "$python" -m cudakern bench 'trimul-training*' --each "$folder"
    step "$python" examples/pair_stack_training.py --json "$folder/esmfold2-training.json"
}

pairformer() {
    step "$python" -m cudakern bench 'attention*' 'transition*' pair-bias msa --each "$folder"
    with_models -m cudakern bench 'pairformer*' --each "$folder"
    with_models examples/pair_stack_training.py --model boltz --json "$folder/boltz-training.json"
}

# The first protein comes first, while the process has loaded none of our kernels.
prediction() {
    with_models -m cudakern bench prediction-first 'prediction*' msa-module --each "$folder"
    with_models examples/boltz_prediction.py --json "$folder/boltz-prediction.json"
}

conv() {
    step "$python" -m cudakern bench 'conv*' batch-norm max-pool --each "$folder"
}

cnn() {
    step "$python" -m cudakern bench 'cnn*' 'programs*' host-new-sizes --each "$folder"
    step "$python" examples/resnet18_labels.py --json "$folder/resnet18-labels.json" \
        ${RESNET18_WEIGHTS:+--weights "$RESNET18_WEIGHTS"}
    step "$python" examples/resnet18_training.py --json "$folder/resnet18-training.json"
}

pointwise() {
    step "$python" -m cudakern bench 'small-ops*' --each "$folder"
}

runtime() {
    step "$python" -m cudakern bench 'runtime*' --each "$folder"
    step "$python" examples/own_kernel.py > "$folder/own-kernel.txt"
}

survey() {
    step "$python" -m cudakern bench 'survey*' --each "$folder"
}

checks() {
    step "$python" -m tests.fuzz --repeats 1000 --json "$folder/fuzz.json"
    step "$python" -m tests.gpu.sanitize --json "$folder/sanitizers.json"
}

portable() {
    step "$python" -m cudakern bench gemm gemm-int8 conv conv-backward trimul-eager transition \
        --each "$folder"
    step "$python" -m tests.gpu.sanitize --tools memcheck --json "$folder/sanitizers.json"
}

for family in ${families:-$usual}; do
    "$family" "$@"
done
exit $status
