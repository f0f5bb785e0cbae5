#!/bin/sh
# `make wheel`: writes a manylinux_2_28 wheel into dist/ for each version of Python that is named.
#
#     tools/wheel.sh 3.11 3.12
#
# The build's settings apply, except CXX. The versions share their objects, all but the binding's.
set -eu
for version in "${@:-}"; do
    case $version in
    3.[1-9][0-9]) ;;
    *) echo "PYTHONS has '$version'; it takes versions from 3.10 up, as in \"3.11 3.12\"" >&2 && exit 2 ;;
    esac
done
if ! command -v micromamba > /dev/null; then
    echo "micromamba was not found, and fetches the wheel's compiler. Put it on PATH, or use" \
        "\`pip wheel --no-deps .\` for a wheel that needs a system as new as this one." >&2
    exit 2
fi

cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
env=$work/env
export PATH="$env/bin:$PATH" CXX="$env/bin/x86_64-conda-linux-gnu-g++" PYTHONNOUSERSITE=1
unset PYTHONPATH
# The wheel is for other machines, so this one's GPUs and driver do not count.
export CUDAKERN_ARCHS="${CUDAKERN_ARCHS:-all}" CUDA_VISIBLE_DEVICES=

for version; do
    rm -rf "$env" "$work/built"
    # From g++ 11 on, exceptions and allocators call into a later libstdc++ than manylinux_2_28's.
    # Python comes along, since Debian's pyconfig.h includes a file from outside the sysroot.
    micromamba create --quiet --yes --prefix "$env" --override-channels --channel conda-forge \
        gxx_impl_linux-64=10.4 sysroot_linux-64=2.28 "python=$version" pip
    # This g++ would put its own folder on the extension's search path for libraries.
    sed -i 's/%{!static:-rpath [^}]*}//' "$env"/lib/gcc/*/*/specs
    pip install --quiet --requirement requirements/wheel.txt
    # By way of an sdist, so that nothing from an earlier build gets in.
    pyproject-build --config-setting=--global-option=--quiet --outdir "$work/built"
    auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist "$work"/built/*.whl
done
