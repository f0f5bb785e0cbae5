"""The headers that a program reads, other than the installed ones. NVRTC does not list them."""

import re
from pathlib import Path

from cudakern import native
from cudakern.jit.program import HEADERS, Program

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">])?', re.MULTILINE)


def digests(program: Program) -> dict[str, str | None] | None:
    """A digest for each path that an #include may try, since a new file there matters too.

    None if a macro names a header, which only the compiler could follow.
    """
    folders = [*map(Path, program.include_dirs), HEADERS]
    found: dict[str, str | None] = {}
    read: set[Path] = set()
    pending = [(f'#include "jit/signature.cuh"\n{program.source}', folders)]
    while pending:
        text, searched = pending.pop()
        for name in _INCLUDE.findall(text):
            if not name:
                return None
            for path in (folder / name for folder in searched):
                if str(path) not in found:
                    found[str(path)] = native.digest(path)
                if found[str(path)] and path.resolve() not in read:
                    read.add(path.resolve())
                    pending.append((path.read_text(errors="replace"), [path.parent, *folders]))
    return found
