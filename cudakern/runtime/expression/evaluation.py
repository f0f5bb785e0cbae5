"""An expression's value: by plain PyTorch, or as CUDA code. Every step has one float type."""

import struct
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cudakern.runtime.expression.operations import OPERATIONS
from cudakern.runtime.expression.syntax import Call, Tree


def by_pytorch(tree: Tree, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    if isinstance(tree, Call):
        operands = [by_pytorch(each, inputs, dtype) for each in tree.operands]
        return OPERATIONS[tree.operation].reference(*operands).to(dtype)
    if isinstance(tree, str):
        return inputs[tree].to(dtype)
    return torch.tensor(tree, dtype=dtype, device="cpu")


def as_functor(tree: Tree, names: Sequence[str], real: str) -> str:
    """`struct Expression`, on `real`: float or double. It has none of the user's names."""
    suffix = "f" * (real == "float")
    variables: dict[Tree, str] = {name: f"x{index}" for index, name in enumerate(names)}
    parameters = ", ".join(f"{real} {each}" for each in variables.values())
    steps: list[str] = []

    def variable(tree: Tree) -> str:
        if tree not in variables:
            if isinstance(tree, Call):
                operands = [variable(each) for each in tree.operands]
                code = OPERATIONS[tree.operation].code.format(*operands, f=suffix)
                code = code or f"{tree.operation}{suffix}({', '.join(operands)})"
            else:
                code = _literal(float(tree))
            variables[tree] = f"v{len(steps)}"
            steps.append(f"    {real} {variables[tree]} = {code};\n")
        return variables[tree]

    result = variable(tree)
    return (
        f"struct Expression {{\n  __device__ __forceinline__ {real} operator()({parameters}) {{\n"
        f"{''.join(steps)}    return {result};\n  }}\n}};\n"
    )


def _literal(number: float) -> str:
    """The compiler refuses a literal outside the range of its type, so those go by their bits."""
    if number == 0 or 1e-37 < number < 1e38:
        return repr(number)
    (bits,) = struct.unpack("q", struct.pack("d", number))
    return f"__longlong_as_double({bits}LL)"
