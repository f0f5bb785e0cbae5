"""This PyTorch has what the package uses of it, also on the routes that only CUDA tensors take."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import cudakern as ck
from cudakern.compat import (
    allows_tf32,
    allows_tf32_conv,
    put_before_dispatcher,
    tensor_guards,
)


def names_in(source):
    """The dotted names of PyTorch's that a file uses, less those that it asks `hasattr` about."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {e.asname or e.name: f"{node.module}.{e.name}" for e in node.names}

    def dotted(node):
        if isinstance(node, ast.Attribute):
            return f"{dotted(node.value)}.{node.attr}"
        return imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    optional = {
        f"{dotted(node.args[0])}.{getattr(node.args[1], 'value', '')}"
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "hasattr"
    }
    return {name for name in map(dotted, nodes) if name.startswith("torch.")} - optional


def exists(name):
    if name.startswith("torch._C._cuda_") and not torch.version.cuda:  # the stubs still list it
        stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
        return f"def {name.removeprefix('torch._C.')}(" in stubs.read_text()
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def test_every_name_exists():
    files = Path(ck.__file__).parent.rglob("*.py")
    names = set().union(*(names_in(path.read_text()) for path in files))
    assert {
        "torch._C._cuda_getCurrentRawStream",
        "torch.autograd.forward_ad._current_level",
    } < names
    absent = {"torch._C._cuda_noSuchName", "torch._C._no_such_name"}
    assert {name for name in names | absent if not exists(name)} == absent


def test_private_names_stand_in_one_file():
    package = Path(ck.__file__).parent
    users = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if any(re.search(r"\._(?!_)", name) for name in names_in(path.read_text()))
    }
    assert users == {"compat.py"}


def test_so_do_the_private_attributes_of_layers_and_tensors():
    owners = torch.nn.ConvTranspose2d(1, 1, 1), torch.empty(0)
    private = {name for each in owners for name in dir(each) if re.match("_[a-z]", name)}
    package = Path(ck.__file__).parent
    users = {
        (path.relative_to(package).as_posix(), node.attr)
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) != "super()"  # in a method that PyTorch lets subclasses replace
    }
    assert {name for name, _ in users} == {"compat.py"}, users


def test_a_shortcut_comes_before_the_dispatcher():
    library = torch.library.Library("cudakern_test", "FRAGMENT")
    library.define("shortened(Tensor x, int n=1) -> Tensor")
    library.impl("shortened", lambda x, n=1: x + n, "CPU")
    op = torch.ops.cudakern_test.shortened.default
    put_before_dispatcher(op, lambda x, n=1: -x if n == 2 else NotImplemented)
    x = torch.tensor(5)
    assert [op(x), op(x, 2), op(x, n=2)] == [6, -5, 7]


def test_the_guards_tell_apart_all_that_a_plan_depends_on():
    x = torch.empty(4, 6)
    guards = tensor_guards([x, x])
    assert guards.check(x, torch.empty(4, 6))
    unlike = [
        torch.empty(5, 6),
        torch.empty(4, 6, 1),
        torch.empty(6, 4).T,
        x.double(),
        x.to("meta"),
        x._neg_view(),
        x.to_sparse(),
        torch.nn.Parameter(x, requires_grad=False),
    ]
    assert not any(guards.check(x, each) for each in unlike)


@pytest.mark.parametrize(
    ("backend", "read"),
    [(torch.backends.cuda.matmul, allows_tf32), (torch.backends.cudnn, allows_tf32_conv)],
)
def test_the_tf32_switches_are_read(backend, read):
    before = backend.allow_tf32
    for value in (not before, before):
        backend.allow_tf32 = value
        assert read() is value


def test_a_convolution_follows_cudnns_switch_only_with_cudnn(monkeypatch):
    assert allows_tf32_conv()
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert not allows_tf32_conv()
