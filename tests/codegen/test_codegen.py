import os
import shutil
import subprocess
import sys

import pytest

from codegen.__main__ import main
from tests.codegen.tree import add_line, contents, snapshot
from tests.fixtures.processes import ROOT


def test_writes_the_committed_files_from_nothing_without_torch(root):
    shutil.rmtree(root / "generated")
    program = (
        "import sys, pathlib; from codegen.__main__ import main;"
        f"assert main([], pathlib.Path({str(root)!r})) == 0;"
        "assert not {'torch', 'cudakern'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    assert contents(root) == contents(ROOT)


def test_a_new_tile_is_one_line_and_rewrites_only_what_differs(root):
    before = snapshot(root)
    add_line(root, '{{ wgmma(dtype="f16", tile=(64, 48, 64), schedule="solo", stages=3) }}')
    assert main([], root) == 0
    changed = {path.name for path, state in snapshot(root).items() if before.get(path) != state}
    assert changed == {"matmul_wgmma_sm90_64x48x64_solo_s3.cu", "manifest.json", "registry.cpp"}


DAMAGE = {
    "stale": lambda root: (root / "generated/registry.cpp").write_text("// by hand"),
    "missing": lambda root: (root / "generated/matmul/matmul_tile.cu").unlink(),
    "extra": lambda root: (root / "generated/matmul/old.cu").write_bytes(b"\xff by hand"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_check_reports_and_a_run_repairs(root, kind, capsys):
    assert main(["--check"], root) == 0
    DAMAGE[kind](root)
    damaged = snapshot(root)
    assert main(["--check"], root) == 1
    assert snapshot(root) == damaged
    printed = capsys.readouterr().out
    assert f"{kind}: generated/" in printed and "@@" in printed
    assert main([], root) == 0
    assert contents(root) == contents(ROOT)


def test_check_sees_a_changed_template(root, capsys):
    add_line(root, '{{ wgmma(dtype="f16", tile=(64, 48, 64), schedule="solo", stages=3) }}')
    assert main(["--check"], root) == 1
    assert '+      {"matmul_wgmma_sm90_f16_64x48x64_solo_s3"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ('tile=(128, 256, 64), schedule="coop", stages=5', "bytes of shared memory"),
        ('tile=(96, 128, 64), schedule="solo", stages=2', "do not divide M = 96"),
        ('tile=(64, 128, 64), schedule="coop", stages=2', "do not divide M = 64"),
        ('tile=(64, 100, 64), schedule="solo", stages=2', "do not divide N = 100"),
        ('tile=(64, 64, 48), schedule="solo", stages=2', "does not divide K = 48"),
        ('tile=(64, 512, 64), schedule="solo", stages=2', "at most 256"),
        ('tile=(128, 256, 64), schedule="pingpong", stages=2', "256 accumulator registers"),
        ('tile=(64, 64, 64), schedule="solo", stages=1', "2 to 32 stages"),
        ('tile=(64, 64, 64), schedule="relay", stages=2', "solo, coop, pingpong"),
        ('tile=(64, 64), schedule="solo", stages=2', "(M, N, K)"),
        ('tile=(64, 0, 64), schedule="solo", stages=2', "positive integers"),
        ('tile="64x64x64", schedule="solo", stages=2', "positive integers"),
        ('tile=(64, 64, 64), schedule="solo", stage=2', "unexpected keyword argument 'stage'"),
        ("tile=(64, 64, 64), schedule=solo, stages=2", "'solo' is undefined"),
        ('tile=(128, 128, 64), schedule="pingpong", stages=6', "listed twice"),
    ],
)
def test_an_impossible_variant_is_refused_with_its_line_and_reason(root, fields, reason, capsys):
    before = snapshot(root)
    add_line(root, f'{{{{ wgmma(dtype="bf16", {fields}) }}}}')
    line = len((root / "templates/matmul/variants.j2").read_text().splitlines())
    assert main([], root) == 2
    error = capsys.readouterr().err
    assert f"templates/matmul/variants.j2:{line}: " in error and reason in error
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('wgmma(dtype="bf16")', "is not inside {{ }}"),
        ("{{ wgmma(dtype=", "variants.j2"),
        ('{{ wgmma(dtype="f32", tile=(64, 64, 64), schedule="solo", stages=2) }}', "one of bf16"),
        ('{{ grouped(dtype="i8", tile=(64, 64, 128), schedule="solo") }}', "only bf16 and f16"),
        ('{{ wgmma(dtype="tf32", tile=(64, 64, 64), schedule="solo") }}', "K must be 32"),
        ('{{ wgmma(dtype="fp8", tile=(128, 256, 128), schedule="coop") }}', "256 accumulator"),
        ('{{ simt(schedule="naive", tile=(64, 64, 1)) }}', "4096 threads"),
    ],
)
def test_other_mistakes_in_the_list(root, line, reason, capsys):
    add_line(root, line)
    assert main([], root) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arithmetic", "tile", "schedule", "warpgroups", "reason"),
    [
        ("int8", (64, 64, 64), "fused", (2, 2), "bf16, f16, f16x2"),
        ("f16", (64, 64, 64), "relay", (2, 2), "fused, stored, streamed"),
        ("f16", (64, 96, 64), "fused", (2, 2), "multiples of 64"),
        ("f16", (64, 64, 64), "fused", (9, 2), "1 to 8 warpgroups"),
        ("f16", (64, 2048, 64), "streamed", (2, 2), "no room for one step"),
        ("f16", (64, 64, 320), "stored", (2, 2), "at most 256 channels"),
        ("f16", (64, 384, 64), "stored", (4, 2), "registers a thread"),
    ],
)
def test_an_impossible_trimul_variant_is_refused(
    root, arithmetic, tile, schedule, warpgroups, reason, capsys
):
    add_line(root, f"{{{{ wgmma({arithmetic=}, {tile=}, {schedule=}, {warpgroups=}) }}}}", "trimul")
    assert main([], root) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "reason"),
    [("tile=(64, 256)", "outgrow the registers"), ("tile=(64, 64), schedule='ring'", '"held"')],
)
def test_an_impossible_trimul_grad_variant_is_refused(root, fields, reason, capsys):
    add_line(root, f"{{{{ wgmma({fields}) }}}}", "trimul_grad")
    assert main([], root) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": "f64"}, "sums in fp32"),
        ({"schedule": "transposed"}, "also the transposed pass"),
        ({"tile": (4, 7)}, "(threads, groups, channels, pixels)"),
        ({"tile": (100, 1, 1, 7)}, "not whole warps"),
        ({"tile": (128, 2, 2, 7)}, "not several of both"),
        ({"tile": (256, 1, 4, 7)}, "registers a thread, of 64"),
    ],
)
def test_an_impossible_stencil_variant_is_refused(root, changes, reason, capsys):
    fields = {"dtype": "f32", "schedule": "forward", "tile": (128, 1, 2, 9)} | changes
    add_line(root, f"{{{{ stencil(**{fields}) }}}}", "conv")
    assert main([], root) == 2
    assert reason in capsys.readouterr().err


MMA = {"dtype": "bf16", "tile": (128, 128, 32), "warps": (2, 2), "stages": 5}
STAGES = {"arithmetic": "f16", "tile": (64, 64, 64), "schedule": "stored", "warpgroups": (2, 2)}


def portable_line(family, kind, changes):
    fields = (STAGES if family == "trimul" else MMA) | changes
    return f"{{{{ {kind}({', '.join(f'{name}={value!r}' for name, value in fields.items())}) }}}}"


@pytest.mark.parametrize(
    ("family", "kind", "changes", "reason"),
    [
        ("matmul", "mma", {"dtype": "tf32x3"}, "one of bf16, f16, i8"),
        ("matmul", "mma", {"schedule": "solo"}, "must be multistage"),
        ("matmul", "mma", {"tile": (128, 128)}, "(M, N, K)"),
        ("matmul", "mma", {"tile": (128, 96, 32)}, "powers of two"),
        ("matmul", "mma", {"warps": (4, 4)}, "4 or 8 in all"),
        ("matmul", "mma", {"tile": (16, 128, 64)}, "not 8 x 64"),
        ("matmul", "mma", {"tile": (256, 128, 32)}, "256 accumulator registers"),
        ("matmul", "mma", {"tile": (128, 128, 16)}, "64 or 128 bytes, not 32"),
        ("matmul", "mma", {"tile": (16, 64, 32), "warps": (1, 4)}, "cannot copy equal shares"),
        ("matmul", "mma", {"tile": (256, 64, 32), "warps": (4, 1)}, "cannot copy equal shares"),
        ("matmul", "mma", {"stages": 1}, "at least 2 stages"),
        ("conv", "mma", {"tile": (64, 128, 32), "warps": (4, 1), "stages": 2}, "epilogue needs"),
        ("conv", "mma", {"dtype": "i8"}, "one of bf16, f16, tf32"),
        ("conv", "mma_wgrad", {"dtype": "tf32", "tile": (128, 128, 16)}, "at least 32 pixels"),
        ("conv", "mma_wgrad", {"dtype": "tf32", "tile": (32, 64, 32), "warps": (2, 2)}, "32 x 32"),
        ("conv", "mma_wgrad", {"tile": (256, 64, 32), "warps": (4, 1)}, "cannot copy equal"),
        ("trimul", "mma", {"arithmetic": "f16x2"}, "needs Hopper"),
        # Each of these would fit Hopper's shared memory.
        (
            "matmul",
            "mma",
            {"stages": 7},
            "114688 bytes of shared memory, and portable allows 101376",
        ),
        ("conv", "mma", {"stages": 7}, "portable allows 101376"),
        ("conv", "mma_wgrad", {"stages": 7}, "portable allows 101376"),
        ("trimul", "mma", {"tile": (64, 768, 64), "schedule": "streamed"}, "no room for one step"),
        ("trimul", "mma", {"tile": (64, 192, 128), "schedule": "fused"}, "must hold all"),
    ],
)
def test_an_impossible_portable_variant_is_refused(root, family, kind, changes, reason, capsys):
    add_line(root, portable_line(family, kind, changes), family)
    assert main([], root) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "kind"),
    [("matmul", "mma"), ("conv", "mma"), ("conv", "mma_wgrad"), ("trimul", "mma")],
)
def test_a_new_portable_tile_is_one_line(root, family, kind):
    add_line(root, portable_line(family, kind, {}), family)
    assert main([], root) == 0
    (new,) = contents(root).keys() - contents(ROOT).keys()
    assert new.parent.name == family and "_sm80_" in new.name


def test_a_family_needs_its_record(root, capsys):
    (root / "templates/fft").mkdir()
    (root / "templates/fft/variants.j2").touch()
    assert main([], root) == 2
    assert "needs codegen/families/fft.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("KINDS", None, "max_pool.py needs KINDS"),
        ("Window.op", "pointwise", 'Window needs op = "max_pool"'),
        ("Window.template", "window.j2", "Window needs a .cu.j2 or .cpp.j2"),
    ],
)
def test_a_mistake_in_a_familys_record(root, attribute, value, reason, monkeypatch, capsys):
    if value is None:
        monkeypatch.delattr(f"codegen.families.max_pool.{attribute}")
    else:
        monkeypatch.setattr(f"codegen.families.max_pool.{attribute}", value)
    assert main([], root) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("right", "wrong"), [("name }}_kernel", "name }}"), ("::max_pool", "::pointwise")]
)
def test_a_template_must_define_what_the_registry_looks_for(root, right, wrong, capsys):
    template = root / "templates/max_pool/streaming.cpp.j2"
    template.write_text(template.read_text().replace(right, wrong))
    assert main([], root) == 2
    assert "max_pool_window_kernel()` in `namespace cudakern::max_pool`" in capsys.readouterr().err


def test_list_shows_the_variants_and_bears_a_closed_pipe(capsys):
    assert main(["--list"]) == 0
    assert "\nmatmul_naive " in capsys.readouterr().out
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "codegen", "--list"]
    result = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert not result.stderr


def test_each_file_names_its_template():
    assert all(b"Generated from templates/" in data[:100] for data in contents(ROOT).values())
