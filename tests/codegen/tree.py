"""Reads and edits a copy of the templates and the generated files."""


def snapshot(root):
    files = sorted(path for path in (root / "generated").rglob("*") if path.is_file())
    return {path.relative_to(root): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def contents(root):
    return {path: data for path, (data, _) in snapshot(root).items()}


def add_line(root, line, family="matmul"):
    with (root / f"templates/{family}/variants.j2").open("a") as listing:
        listing.write(line + "\n")
