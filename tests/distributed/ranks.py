"""Processes that stay up from test to test, and run a test's body as the ranks of a mesh."""

import functools
import importlib
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import pytest
import torch

import cudakern as ck
from cudakern.bench.ranks import join

_SECONDS = 150

# The ranks are forked from one fresh process, so the slow imports are paid once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])


class Ranks:
    def __init__(self, count, device, folders):
        self.count, self.device, self.folders = count, device, folders
        self.processes, self.pipes = [], []

    def run(self, *job):
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send(job)
            self._await_all()
        except BaseException:
            self.stop()  # the others may be waiting in a collective
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        folder = self.folders.mktemp("ranks")
        for rank in range(self.count):
            ours, theirs = _context.Pipe()
            arguments = theirs, folder, rank, self.count, self.device
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def _await_all(self):
        waiting = list(self.pipes)
        while waiting:
            ready = wait(waiting, _SECONDS)
            assert ready, f"{len(waiting)} ranks did not finish in {_SECONDS} s"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "its process ended"
                if failure:
                    pytest.fail(f"rank {self.pipes.index(pipe)}: {failure}", pytrace=False)


def on_each_rank(test):
    """The test runs in the ranks, where its `mesh` is their DeviceMesh, each from seed 0."""

    @functools.wraps(test)
    def send(mesh, **arguments):
        mesh.run(test.__module__, test.__name__, arguments)

    return send


def meshes(*counts, gpu=False):
    """Parametrises `mesh`: so many ranks on the CPU, and two that share the card."""
    cases = [pytest.param((count, "cpu"), id=f"cpu{count}") for count in counts]
    cases += [pytest.param((2, "cuda"), id="cuda2", marks=pytest.mark.gpu)] * gpu
    return pytest.mark.parametrize("mesh", cases, indirect=True)


def _serve(pipe, folder, rank, count, device):
    os.environ["CUDAKERN_CACHE_DIR"] = str(folder / "cache")
    mesh = None
    while True:
        module, name, arguments = pipe.recv()
        try:
            if mesh is None:
                mesh = join(str(folder / "store"), rank, count, device)
            test = getattr(importlib.import_module(module), name).__wrapped__
            torch.manual_seed(0)
            with ck.tuning("off"):
                test(mesh=mesh, **arguments)
        except BaseException:  # pytest's own failures are no Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
