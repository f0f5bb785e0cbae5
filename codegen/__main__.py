"""The command line."""

import argparse
import signal
import sys
from pathlib import Path

from codegen.catalog import read_variants
from codegen.emit import emit
from codegen.sync import changes
from codegen.variant import TemplateError, Variant

ROOT = Path(__file__).resolve().parent.parent


def main(argv: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m codegen", description="Write generated/ from templates/."
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check", action="store_true", help="change nothing; print the diff and exit 1 if any"
    )
    mode.add_argument("--list", action="store_true", help="show the variants")
    options = parser.parse_args(argv)

    try:
        variants = read_variants(root / "templates")
        files = emit(root / "templates", variants)
    except TemplateError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.list:
        _list(variants)
        return 0

    pending = changes(root / "generated", files)
    for change in pending:
        label = str(change.path.relative_to(root))
        if options.check:
            print(f"{change.kind}: {label}\n{change.diff(label)}")
        else:
            change.apply()
            print(f"{'deleted' if change.new is None else 'wrote'} {label}")
    if options.check and pending:
        print("generated/ does not match templates/. Run `python -m codegen`.", file=sys.stderr)
        return 1
    print(f"generated/ is up to date: {len(variants)} variants in {len(files)} files")
    return 0


def _list(variants: list[Variant]) -> None:
    width = max((len(variant.name) for variant in variants), default=0)
    for variant in variants:
        dtypes = ",".join(variant.dtypes)
        shared = f"{variant.shared_bytes / 1024:4.0f} KiB shared"
        line = f"{variant.name:{width}}  {variant.architecture:8}  {dtypes:16}  {shared}"
        print(line + ("  starter" if variant.starter else ""))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly in `--list | head`
    sys.exit(main())
