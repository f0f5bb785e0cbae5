"""The user's cache and the shipped tables, whole and damaged."""

import dataclasses
import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cudakern as ck
from cudakern import native
from cudakern.bench.gemm import suites as gemm
from cudakern.dispatch.explain import query_of_call
from cudakern.selection import cache, files, selector, shipped
from cudakern.selection.choice import Choice
from cudakern.selection.devices import DESCRIBED
from cudakern.selection.settings import Settings
from tests.fixtures.processes import run_python
from tests.fixtures.variants import WGMMA

TILE = Choice("matmul_tile")


def source_from_disk(query):
    selector.forget()
    return selector.select(query, Settings("off")).source


def test_version_1_of_a_cache_file(query):
    cache.store(query.key, Choice.of("matmul_x", {"swap": 1, "split": 4}), "auto")
    assert json.loads(cache.path_of(query.key).read_text()) == {
        "version": 1,
        "op": "matmul",
        "gpu": "NVIDIA H100 80GB HBM3, 132 SMs",
        "problem": "a=k-major b=k-major batch=1 bias=0 dtype=bfloat16 k=1024 m=208 n=576 "
        "out=rows out_dtype=bfloat16",
        "digest": native.build().digests["matmul"],
        "choice": "matmul_x split=4 swap=1",
        "mode": "auto",
    }


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"gpu": "another"},
        {"digest": "0"},
        {"problem": None},
        {"choice": None},
        {"choice": ["matmul_tile"]},
        {"choice": "matmul_gone"},
        {"choice": "matmul_tile split=2"},
        {"choice": "{} split=-1"},
        {"choice": "{} split=99999999999999999999"},
        {"choice": "{} cluster_m=3"},
    ],
)
def test_a_foreign_entry_is_a_miss(query, change):
    cache.store(query.key, TILE, "auto")
    assert source_from_disk(query) == "cache"
    path = cache.path_of(query.key)
    text = json.dumps(json.loads(path.read_text()) | change)
    path.write_text(text.replace("{} ", f"{WGMMA[0].name} "))
    assert source_from_disk(query) == "model"


def test_a_damaged_file_is_a_miss_and_is_replaced(query):
    cache.store(query.key, TILE, "auto")
    path = cache.path_of(query.key)
    whole = path.read_bytes()
    cuts = [whole[:length] for length in range(0, len(whole) - 1, 7)]
    for data in [*cuts, b"\xff\xfe\x00", b"[]", b"null", b"[" * 100_000]:
        path.write_bytes(data)
        assert source_from_disk(query) == "model"
    path.unlink()
    os.mkfifo(path)
    assert source_from_disk(query) == "model"
    cache.store(query.key, TILE, "auto")
    assert source_from_disk(query) == "cache"


def test_a_full_disk_keeps_the_old_file_and_the_new_choice_in_memory(query, monkeypatch, cache_dir):
    cache.store(query.key, TILE, "auto")

    def fill_up(path, text):
        path.write_bytes(text[:20].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_up)
    cache.store(query.key, Choice("matmul_naive"), "full")
    assert cache.load(query.key).choice == Choice("matmul_naive")
    selector.forget()
    assert cache.load(query.key).choice == TILE
    assert len([path for path in cache_dir.rglob("*") if path.is_file()]) == 1


def test_a_process_killed_in_mid_write_leaves_the_old_entry(query):
    cache.store(query.key, TILE, "auto")
    path = cache.path_of(query.key)
    run_python(f"""
        import os, pathlib
        from cudakern.selection import files

        def die_halfway(path, text):
            path.write_bytes(text[:20].encode())
            os._exit(0)

        pathlib.Path.write_text = die_halfway
        files.write(pathlib.Path({str(path)!r}), {{"choice": "matmul_naive"}})
    """)
    assert len(list(path.parent.iterdir())) == 2
    assert source_from_disk(query) == "cache" and cache.load(query.key).choice == TILE


def test_a_folder_that_cannot_be_made(query, cache_dir):
    cache_dir.touch()
    cache.store(query.key, TILE, "auto")
    assert cache.load(query.key).choice == TILE
    assert source_from_disk(query) == "model"


def test_readers_never_see_half_of_a_write(tmp_path):
    path = tmp_path / "entry.json"
    files.write(path, {"text": ""})

    def churn(worker):
        for _ in range(100):
            files.write(path, {"text": str(worker) * 20_000})
            assert len(set(files.read(path)["text"])) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert list(tmp_path.iterdir()) == [path]


def test_a_rebuilt_family_voids_only_its_own_entries(query, monkeypatch, tables):
    def rebuild(**digests):
        changed = dataclasses.replace(native.build(), digests=native.build().digests | digests)
        monkeypatch.setattr(native, "build", lambda: changed)

    cache.store(query.key, TILE, "auto")
    shipped.rewrite({query.key: TILE})
    rebuild(conv="new")
    assert source_from_disk(query) == "cache"
    rebuild(matmul="new")
    assert source_from_disk(query) == "shipped"


def test_memory_is_bounded():
    bounded = cache.Bounded()
    for key in range(100_000):
        bounded.put(key, key)
    assert len(bounded) == bounded.CAPACITY and bounded[99_999] == 99_999


def test_rewriting_a_table_keeps_its_other_entries(query, tables):
    other = query.key._replace(problem="other")
    shipped.rewrite({query.key: TILE, other: TILE})
    shipped.rewrite({query.key: Choice("matmul_naive")})
    assert (shipped.load(query.key), shipped.load(other)) == (Choice("matmul_naive"), TILE)


@pytest.mark.parametrize("text", ["", '{"version": 1, "choices": []}', '{"version": 9}'])
def test_a_damaged_table_is_empty(query, tables, text):
    (path,) = shipped.rewrite({query.key: TILE})
    path.write_text(text)
    assert shipped.load(query.key) is None


def test_the_shipped_tables_hold_the_suites_and_none_of_the_unseen_shapes():
    tables = [files.read(path) for path in shipped.FOLDER.glob("matmul-*.json")]
    assert tables
    names = {row.name for row in native.core.variants()}
    for table in tables:
        assert {Choice.parse(text).variant for text in table["choices"].values()} <= names
        gpu = next(key for key, each in DESCRIBED.items() if table["gpu"].startswith(each.name))
        for case in gemm.UNSEEN:
            assert not shipped.load(
                query_of_call(case.ours, *case.make_inputs("meta"), gpu=gpu).key
            )
        for case in [] if native.build().starter else gemm.FORWARD + gemm.BACKWARD + gemm.MODELS:
            assert ck.explain(case.ours, *case.make_inputs("meta"), gpu=gpu).source == "shipped"
