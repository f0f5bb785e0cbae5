"""The rules of the Pairformer's variants, forward and backward."""

import pytest

from codegen.__main__ import main
from tests.codegen.tree import add_line, contents
from tests.fixtures.processes import ROOT

# Possible, and not listed.
FIELDS = {
    ("attention", "wgmma"): {"tile": (128, 64, 32), "rows": 2, "stages": 4},
    ("attention", "mma"): {"tile": (192, 32, 32)},
    ("projection", "wgmma"): {"tile": (64, 192), "warpgroups": 2},
    ("projection", "mma"): {"tile": (64, 192), "warpgroups": 2},
    ("transition", "wgmma"): {"tile": (64, 192), "warpgroups": 2, "stages": 3},
    ("transition", "mma"): {"tile": (64, 192), "warpgroups": 2, "stages": 3},
    ("attention_grad", "wgmma"): {"tile": (128, 64, 32), "rows": 1, "stages": 5},
    ("attention_grad", "mma"): {"tile": (128, 32, 32), "rows": 3},
    ("pairwise_grad", "wgmma"): {"tile": (64, 128), "warpgroups": 2, "stages": 3},
    ("pairwise_grad", "mma"): {"tile": (64, 128), "warpgroups": 1, "stages": 3},
    ("trimul_grad", "mma"): {"tile": (64, 128), "warpgroups": 1, "stages": 3},
}


def add_variant(root, family, kind, **changes):
    fields = {"arithmetic": "bf16"} | FIELDS[family, kind] | changes
    add_line(root, f"{{{{ {kind}(**{fields}) }}}}", family)


@pytest.mark.parametrize(("family", "kind"), FIELDS)
def test_a_new_tile_is_one_line_and_its_arithmetics_share_a_file(root, family, kind):
    add_variant(root, family, kind)
    add_variant(root, family, kind, arithmetic="f16")
    assert main([], root) == 0
    written = contents(root)
    (new,) = written.keys() - contents(ROOT).keys()
    assert new.parent.name == family and new.name.startswith(f"{family}_{kind}_sm")
    assert b"_bf16_" in written[new] and b"_f16_" in written[new]


@pytest.mark.parametrize(
    ("family", "kind", "changes", "reason"),
    [
        ("attention", "wgmma", {"arithmetic": "f16x2"}, "one of bf16, f16, tf32, tf32x3"),
        ("attention", "wgmma", {"arithmetic": "tf32x3"}, "only in 16 bits"),
        ("attention", "wgmma", {"arithmetic": "tf32", "tile": (128, 64, 16)}, "TF32 at D = 32"),
        ("attention", "wgmma", {"tile": (128, 64)}, "(queries, 64, D)"),
        ("attention", "wgmma", {"tile": (96, 64, 32)}, "queries a multiple of 64"),
        ("attention", "wgmma", {"tile": (128, 32, 32)}, "(queries, 64, D)"),
        ("attention", "wgmma", {"tile": (128, 64, 48)}, "one of 16, 32, 64"),
        ("attention", "wgmma", {"tile": (64, 64, 32)}, "2 to 4 consumer warpgroups"),
        ("attention", "wgmma", {"row_groups": 0}, "2 to 4 consumer warpgroups"),
        ("attention", "wgmma", {"rows": 3, "row_groups": 2}, "the same number of rows"),
        ("attention", "wgmma", {"stages": 1}, "at least 2 stages"),
        ("attention", "wgmma", {"rows": 6, "row_groups": 2}, "registers a thread, of 112"),
        ("attention", "wgmma", {"stages": 5}, "sm90 allows 232448"),
        ("attention", "mma", {"tile": (128, 64, 32)}, "(queries, 32, D)"),
        ("attention", "mma", {"tile": (128, 32, 16)}, "one of 32, 64"),
        ("attention", "mma", {"rows": 4}, "has 1 or 2 rows, and fixes its stages"),
        ("attention", "mma", {"stages": 3}, "has 1 or 2 rows, and fixes its stages"),
        ("attention", "mma", {"arithmetic": "tf32", "tile": (128, 32, 64)}, "portable allows"),
        ("projection", "wgmma", {"arithmetic": "tf32"}, "one of bf16, f16, f16x2"),
        ("projection", "wgmma", {"tile": (64,)}, "must be (64, C)"),
        ("projection", "wgmma", {"tile": (128, 64)}, "must be (64, C)"),
        ("projection", "wgmma", {"tile": (64, 96)}, "C a multiple of 64"),
        ("projection", "wgmma", {"warpgroups": 9}, "1 to 8 warpgroups"),
        ("projection", "wgmma", {"warpgroups": 4}, "128 registers a thread, of 128"),
        ("projection", "mma", {"arithmetic": "f16x2", "tile": (64, 448)}, "no room for one step"),
        ("transition", "wgmma", {"warpgroups": 0}, "1 to 8 warpgroups"),
        ("transition", "wgmma", {"arithmetic": "f16x2"}, "272 registers a thread"),
        ("transition", "wgmma", {"stages": 1}, "at least 2 stages"),
        ("transition", "wgmma", {"warpgroups": 4}, "registers a thread, of 128"),
        ("transition", "wgmma", {"stages": 10}, "sm90 allows 232448"),
        ("transition", "mma", {"stages": 5}, "portable allows 101376"),
        ("attention_grad", "wgmma", {"arithmetic": "tf32"}, "only in 16 bits"),
        ("attention_grad", "wgmma", {"tile": (64, 64, 32)}, "2 or 3 consumer warpgroups"),
        ("attention_grad", "wgmma", {"tile": (128, 64, 16)}, "one of 32, 64"),
        ("attention_grad", "wgmma", {"stages": 4}, "it has 5 stages"),
        ("attention_grad", "wgmma", {"passes": 2}, "it has 3 passes, or 2 in bf16"),
        ("attention_grad", "wgmma", {"rows": 3}, "registers a thread"),
        ("attention_grad", "mma", {"tile": (64, 32, 32)}, "holds 128 positions"),
        ("attention_grad", "mma", {"stages": 2}, "it has 3 stages"),
        ("pairwise_grad", "wgmma", {"tile": (64, 192)}, "C must be a multiple of 128"),
        ("pairwise_grad", "wgmma", {"arithmetic": "f16x2"}, "no exact fp32"),
        ("pairwise_grad", "wgmma", {"warpgroups": 4}, "160 registers a thread, of 128"),
        ("pairwise_grad", "mma", {"stages": 6}, "portable allows 101376"),
        ("trimul_grad", "mma", {"stages": 1}, "at least 2 stages"),
    ],
)
def test_an_impossible_variant_is_refused(root, family, kind, changes, reason, capsys):
    add_variant(root, family, kind, **changes)
    assert main([], root) == 2
    assert reason in capsys.readouterr().err
