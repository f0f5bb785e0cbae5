"""Views with drawn strides, amid NaN, for property tests."""

import torch
from hypothesis import strategies as st


@st.composite
def strided(draw, shape):
    """Steps that make a view of `shape`: an order of the modes, a step for each, and an offset."""
    order = draw(st.permutations(range(len(shape))))
    steps = draw(
        st.lists(st.sampled_from([1, 1, 1, 2, 0]), min_size=len(shape), max_size=len(shape))
    )
    strides, size = [0] * len(shape), 1
    for mode in order:
        strides[mode] = size * steps[mode]
        size *= shape[mode] * max(1, steps[mode])
    return shape, strides, draw(st.sampled_from([0, 0, 8, 3])), size


def laid_out(values, shape, strides, offset, size):
    """`values` in such a view. A mode of stride 0 repeats their first. Integers have -1 for NaN."""
    guard = torch.nan if values.is_floating_point() else -1
    buffer = torch.full([offset + size + 8], guard, dtype=values.dtype, device=values.device)
    kept = values[tuple(slice(None if stride else 1) for stride in strides)]
    return buffer.as_strided(kept.shape, strides, offset).copy_(kept).expand(shape)
