"""`make wheel`, with stubs for its tools. tools/installs.sh runs the real ones."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from builder import ROOT

STUBS = {
    "micromamba": """
        until [ "$1" = --prefix ]; do shift; done
        mkdir -p "$2/lib/gcc/x86_64/10" && touch "$2/lib/gcc/x86_64/10/specs"
        echo "$*" | grep -o 'python=[0-9.]*'
    """,
    "pip": "",
    "pyproject-build": 'echo "$CUDAKERN_VARIANTS for $CUDAKERN_ARCHS by ${CXX##*/}"',
    "auditwheel": "",
}
COMPILER = "x86_64-conda-linux-gnu-g++"


@pytest.fixture
def make_wheel(tmp_path):
    for name, body in STUBS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("dirname", "find", "grep", "make", "mkdir", "mktemp", "rm", "sed", "touch"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def run(*settings, **environment):
        environment |= {"PATH": str(tmp_path), "PYTHON": sys.executable}
        command = ["make", "--silent", "wheel", *settings]
        return subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )

    return run


def test_by_default_it_builds_everything_for_this_python(make_wheel):
    lines = [f"python={sysconfig.get_python_version()}", f"all for all by {COMPILER}"]
    assert make_wheel().stdout.splitlines() == lines


def test_the_settings_apply_but_for_the_compiler(make_wheel):
    result = make_wheel(
        "PYTHONS=3.10 3.13", "CUDAKERN_ARCHS=9.0", CUDAKERN_VARIANTS="starter", CXX="g++"
    )
    build = f"starter for 9.0 by {COMPILER}"
    assert result.stdout.splitlines() == ["python=3.10", build, "python=3.13", build]


@pytest.mark.parametrize("versions", ["", "3.9", "3.11 python3.12"])
def test_a_bad_version_stops_it_at_once(make_wheel, versions):
    result = make_wheel(f"PYTHONS={versions}")
    assert result.returncode and not result.stdout and "takes versions from 3.10" in result.stderr


def test_it_fails_without_micromamba(make_wheel, tmp_path):
    (tmp_path / "micromamba").unlink()
    result = make_wheel()
    assert result.returncode and "micromamba was not found" in result.stderr


def test_it_fails_if_auditwheel_does(make_wheel, tmp_path):
    (tmp_path / "auditwheel").write_text("#!/bin/sh\nexit 1\n")
    result = make_wheel("PYTHONS=3.10 3.11")
    assert result.returncode and "python=3.11" not in result.stdout
