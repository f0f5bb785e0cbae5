"""`python -m cudakern`. Each module is a command: its docstring, `add_arguments` and `run`."""

import argparse
import os
import sys

from cudakern.cli import bench, demo, info, run, tune, variants

_COMMANDS = {
    "info": info,
    "variants": variants,
    "demo": demo,
    "bench": bench,
    "tune": tune,
    "run": run,
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cudakern")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    options = parser.parse_args(argv)
    try:
        return int(_COMMANDS[options.command].run(options))
    except BrokenPipeError:  # as in `variants | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
