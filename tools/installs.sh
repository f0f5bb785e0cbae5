#!/bin/sh
# Installs the last commit as users would, each time in a new environment outside the checkout:
#
#     tools/installs.sh [wheel] [sdist] [git] [torch=VERSION] [torch]
#
# wheel, sdist and git install from there and run the demo. The wheel is that of `make wheel`, and
# gets no compiler. torch=VERSION runs the CPU tests against the wheel with that PyTorch, and torch
# with the newest that pip offers; each takes some 7 GB.
# Without a step it runs: wheel sdist git torch=2.7 torch.
#
# The build's settings apply. TORCH is what pip installs for the demo, and PYTEST_FLAGS go to pytest.
set -eu
[ $# -gt 0 ] || set -- wheel sdist git torch=2.7 torch
for step; do
    case $step in
    wheel | sdist | git | torch | torch=[0-9]*) ;;
    *) echo "no step is named '$step'; there are wheel, sdist, git, torch and torch=2.7" >&2 && exit 2 ;;
    esac
done

root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$root" rev-parse HEAD)
git -C "$root" diff --quiet HEAD || echo "Changes that are not committed are left out." >&2
torch=${TORCH:-$(grep '^torch==' "$root/requirements/dev.txt")}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
"${PYTHON:-python3}" -m venv "$work/packaging"
cd "$work"
unset PYTHONS PYTHONPATH PYTHONDONTWRITEBYTECODE
export CUDAKERN_CACHE_DIR="$work/tuning"
packaging/bin/pip install --quiet --upgrade pip build
pip() { "$work/packaging/bin/pip" --python "$work/env/bin/python" install --quiet --no-compile "$@"; }

export_to() { # folder
    mkdir "$1"
    git -C "$root" archive "$commit" | tar -x -C "$1"
}

# Built once, and the sources are then deleted, so that no install can lean on them.
distribution() { # wheel or sdist
    [ ! -d "$1" ] || return 0
    export_to source
    case $1 in
    wheel) make -C source wheel PYTHON="$work/packaging/bin/python" ;;
    sdist) packaging/bin/python -m build --sdist source ;;
    esac > build.log 2>&1 || { tail -n 40 build.log && exit 1; }
    grep '^cudakern: ' build.log || true
    mv source/dist "$1"
    rm -r source
    du -h "$1"/*
}

demo_from() { # what pip installs
    pip "$torch" "$1"
    env/bin/python -m cudakern info
    env/bin/python -m cudakern variants > /dev/null # fails without the extension; the demo does not
    env/bin/python -m cudakern demo
}

tests_on() { # what pip installs as PyTorch
    export_to source
    # Only the kernels' sources stay, for the builder's tests. So the tests import the wheel.
    find source/cudakern -mindepth 1 -maxdepth 1 ! -name csrc -exec rm -r {} +
    # PyTorch comes first and pins the CUDA packages, or pip might take an older one to suit ours.
    pip "$1" torchvision wheel/*.whl
    sed -E -e '/^(-r |(torch|torchvision|clang-format|mypy|ruff)==)/d' -e '/^cuda-/s/==.*//' \
        source/requirements/build.txt source/requirements/dev.txt > tests.txt
    packaging/bin/pip --python env/bin/python freeze | grep '^torch' >> tests.txt
    pip --requirement tests.txt
    cuda=$(env/bin/python -c 'import torch; print((torch.version.cuda or "13")[:2])')
    pip "$(echo wheel/*.whl)[runtime-cu$cuda]"
    cd source
    ../env/bin/python -c 'import cudakern, torch; print(cudakern.__file__, "on", torch.__version__)'
    links=tests/docs/test_reference.py::test_each_link_leads_somewhere # to the deleted sources
    # shellcheck disable=SC2086
    ../env/bin/python -m pytest --quiet -m "not gpu" --deselect $links ${PYTEST_FLAGS:-}
}

run() {
    packaging/bin/python -m venv --without-pip env
    case $1 in
    wheel)
        distribution wheel
        unset CUDA_HOME CXX
        # shellcheck disable=SC2123
        PATH=$work/env/bin
        demo_from wheel/cudakern-*-manylinux_2_28_x86_64.whl
        ;;
    sdist)
        distribution sdist
        demo_from sdist/cudakern-*
        ;;
    git) demo_from "git+file://$root@$commit" ;;
    torch*)
        distribution wheel
        tests_on "$(echo "$1" | sed 's/=.*/=&.*/')" # torch=2.7 is torch==2.7.*
        ;;
    esac
}

# A step that fails spoils the exit status, and the others still run.
status=0 verdicts=
for step; do
    printf '\n== %s\n' "$step"
    rm -rf env source
    set +e # `if` or `||` would turn off -e within the step
    (set -e; run "$step")
    [ $? -eq 0 ] && verdict=passed || verdict=FAILED status=1
    set -e
    verdicts="$verdicts$step: $verdict\n"
done
printf '\n%b' "$verdicts"
exit $status
