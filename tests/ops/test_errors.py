"""Bad input is a clear error before any launch, by every route."""

import contextlib

import pytest
import torch

import cudakern as ck

BAD_CALLS = [
    (lambda t: ck.matmul(t(3, 4), t(5, 6)), ValueError, r"a has shape \(3, 4\) and b has \(5, 6\)"),
    (lambda t: ck.matmul(t(), t(1, 6)), ValueError, "at least one dimension"),
    (lambda t: ck.matmul(t(2, 3, 4), t(3, 4, 6)), ValueError, "batch dimensions"),
    (
        lambda t: ck.matmul(t(3, 4), t(4, 6).half()),
        TypeError,
        "b has dtype torch.float16 and a has",
    ),
    (lambda t: ck.matmul(t(3, 4).long(), t(4, 6).long()), TypeError, "one of torch.bfloat16"),
    (lambda t: ck.matmul(t(3, 4).cfloat(), t(4, 6).cfloat()), TypeError, "a has dtype torch.compl"),
    (lambda t: ck.matmul([[1.0]], t(1, 1)), TypeError, "a is a list; it must be a torch.Tensor"),
    (lambda t: ck.matmul(t(1, 1), None), TypeError, "b is a NoneType"),
    (lambda t: ck.matmul(None, t(1, 1)), TypeError, "a is a NoneType"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3).to_sparse()), TypeError, "b is a torch.sparse_coo"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3).to("meta")), ValueError, "b is on meta and a on"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out_dtype=torch.half), TypeError, "out_dtype is torch"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out_dtype="float32"), TypeError, "out_dtype is 'float"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out=t(3, 4)), ValueError, r"must have shape \(3, 3\)"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out=t(3, 3).half()), TypeError, "out has dtype"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out=t(3).expand(3, 3)), ValueError, "share memory"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out=t(5).unfold(0, 3, 1)), ValueError, "share memory"),
    (lambda t: ck.matmul(t(3, 3), t(3, 3), out=7), TypeError, "out is a int"),
    (lambda t: ck.matmul(t(3, 3).requires_grad_(), t(3, 3), out=t(3, 3)), ValueError, "gradient"),
    (lambda t: ck.linear(t(3, 4), t(4)), ValueError, r"weight has shape \(4,\); it must be \[N, K"),
    (lambda t: ck.linear(t(3, 4), t(6, 5)), ValueError, r"x has shape \(3, 4\).*\[\.\.\., 5\]"),
    (lambda t: ck.linear(t(3, 4), t(6, 4), t(5)), ValueError, r"bias has shape \(5,\).*\[6\]"),
    (lambda t: ck.linear(t(3, 4), t(6, 4), t(6).double()), TypeError, "bias has dtype"),
    (lambda t: ck.linear(t(3, 4), t(6, 4), 1.0), TypeError, "bias is a float"),
    (lambda t: ck.linear(t(3, 4), None), TypeError, "weight is a NoneType"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
@pytest.mark.parametrize("route", ["direct", "dispatcher"])
def test_bad_call(device, route, call, error, message):
    mode = torch.device(device) if route == "dispatcher" else contextlib.nullcontext()
    with mode, pytest.raises(error, match=message):
        call(lambda *shape: torch.ones(shape, device=device))


@pytest.mark.gpu
def test_tensors_on_the_cpu_and_the_gpu():
    here, there = torch.ones(4, 4), torch.ones(4, 4, device="cuda")
    for a, b in [(here, there), (there, here)]:
        with pytest.raises(ValueError, match="must be on one device"):
            ck.matmul(a, b)
    with pytest.raises(ValueError, match="out is on cpu"):
        ck.matmul(there, there, out=here)


def test_out_may_not_be_an_inference_tensor_outside_inference_mode(device):
    a = torch.ones(4, 4, device=device)
    with torch.inference_mode():
        out = ck.matmul(a, a, out=torch.empty_like(a))
    with pytest.raises(RuntimeError, match="inference tensor"):
        ck.matmul(a, a, out=out)
