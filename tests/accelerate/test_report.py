import re

import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import cudakern as ck
from tests.accelerate.architectures import ARCHITECTURES


class OwnForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = torchvision.models.resnet.BasicBlock(4, 4)
        self.head, self.own, self.unused = nn.Linear(8, 8), OwnForward(8, 8), nn.Linear(8, 8)

    def forward(self, x, scale=1):
        return nn.functional.dropout(self.own(self.head(self.block(x)))) * scale


def printed(capsys, *args, **kwargs):
    assert ck.report(*args, **kwargs) is None
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_it_tells_what_is_converted_fused_and_left(everywhere, capsys, is_accelerated):
    model = ck.accelerate(Net()) if is_accelerated else Net()
    classes, text = [type(each) for each in model.modules()], printed(capsys, model)
    assert text.startswith(
        f"Net, {'as' if is_accelerated else 'if'} accelerated Weights 87% of 480"
    )
    assert "Converted 2 Conv2d, 2 Linear Fused 1 BasicBlock" in text
    assert "Left alone own (OwnForward): we have no op for its forward Not fused 1 Net" in text
    assert [type(each) for each in model.modules()] == classes and "Wall time" not in text


@pytest.mark.parametrize("casts", [False, True])
def test_with_inputs_it_times_the_model_and_leaves_its_state(everywhere, device, capsys, casts):
    model, x = Net().to(device), torch.randn(2, 4, 8, 8, device=device)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    torch.manual_seed(1)
    with torch.autocast(device, torch.bfloat16, casts):
        text = printed(capsys, model, x, scale=2)
    assert "73% of 480 ran on our ops" in text
    before, after, ratio = map(
        float, re.search(r"(\S+) ms before and (\S+) ms after, a ratio of (\S+)", text).groups()
    )
    assert ratio == pytest.approx(before / after, rel=0.05)
    assert device == "cpu" or "so it is the host" in text
    drawn = torch.rand(2, device=device)
    torch.manual_seed(1)
    assert_close((model.state_dict(), drawn), (state, torch.rand(2, device=device)))


def test_it_says_why_nothing_runs_on_our_ops(capsys):
    assert "0% of 480 run on our ops wherever that pays, as the model is not on a GPU" in printed(
        capsys, Net()
    )


def test_a_large_model_fits_a_screen(capsys):
    ck.report(nn.ModuleList(ARCHITECTURES[name].make() for name in list(ARCHITECTURES)[::4]))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100


def test_an_error_in_the_model_leaves_it_as_it_was():
    model = Net()
    with pytest.raises(RuntimeError):
        ck.report(model, torch.ones(2, 5, 8, 8))
    assert type(model.head) is nn.Linear
    with pytest.raises(ValueError, match="report: model has lazy parameters"):
        ck.report(nn.LazyLinear(2))
