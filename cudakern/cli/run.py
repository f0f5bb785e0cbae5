"""Run an unedited Python program with its folding layers on cudakern's kernels."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import json
import os
import runpy
import shutil
import sys
import sysconfig
import tempfile
import types
from pathlib import Path

from cudakern.acceleration.folding.watch import WATCHED
from cudakern.cli.summary import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "python -m cudakern run [-h] (script | -m module | command) [argument ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    parser.epilog = "example: python -m cudakern run boltz predict input.yaml"


def run(options: argparse.Namespace) -> int:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise ValueError("run needs a script, `-m` and a module, or a console command")
    name, *arguments = words
    if options.is_module and not importlib.util.find_spec(name.partition(".")[0] or "?"):
        raise ValueError(f"{sys.executable} has no module named {name}")
    target = name if options.is_module else _find_script(name)

    sys.argv = [target, *arguments]
    with tempfile.TemporaryFile() as file:
        summary, process = Summary.in_file(file), os.getpid()
        summary.watch()
        _watch_children(summary)
        try:
            return _run_program(target, options.is_module)
        finally:
            if os.getpid() == process:  # a child of `os.fork` ends here too
                summary.show()


def _watch_children(summary: Summary) -> None:
    """Each Python that inherits this environment runs startup/sitecustomize.py."""
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    settings = {"prefix": os.path.realpath(sys.prefix), "names": WATCHED, "summary": summary}
    os.environ["CUDAKERN_RUN"] = json.dumps(settings)


def _run_program(target: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            _run_script(target)
    except Exception as error:  # the program's own, so it ends as Python would end it
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _find_script(name: str) -> str:
    if os.path.isfile(name):
        path = name
    else:  # this environment's commands come first, even if it is not activated
        folders = os.pathsep.join((sysconfig.get_path("scripts"), *os.get_exec_path()))
        path = shutil.which(name, path=folders) or ""
    if not path:
        raise ValueError(f"{name} is neither a file nor a command; for a module, use -m")
    with open(path, "rb") as file:
        first, second = file.readline(1000), file.readline(1000)
    # If the interpreter's path is too long for the first line, pip's scripts start it from sh.
    is_foreign = first.startswith(b"#!") and b"python" not in first and b"'''exec'" not in second
    if first.startswith(b"\x7fELF") or (is_foreign and not path.endswith(".py")):
        raise ValueError(
            f"{path} is not a Python program; name the script or module that it starts"
        )
    return path


def _run_script(script: str) -> None:
    """As Python does. `runpy` would leave `__file__` relative, and `__main__` ours at exit."""
    path = os.path.abspath(script)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
