"""Renders the variants into the text of every file in `generated/`."""

import json
from collections import defaultdict
from pathlib import Path

from codegen.catalog import environment, render
from codegen.variant import DTYPE_NAMES, TemplateError, Variant


def emit(templates: Path, variants: list[Variant]) -> dict[str, str]:
    """The contents of `generated/`, by relative path."""
    jinja = environment(templates)
    groups: dict[str, list[Variant]] = defaultdict(list)
    for variant in variants:
        suffix = Path(variant.template).suffixes[0]  # .cpp, without kernels, compiles faster
        groups[f"{variant.op}/{variant.file_stem}{suffix}"].append(variant)

    def source(template: str, members: list[Variant]) -> str:
        text = render(jinja, template, variants=members, dtype_names=DTYPE_NAMES)
        return f"// {_banner(f'templates/{template}')}\n{text}"

    files = {
        path: source(f"{group[0].op}/{group[0].template}", group) for path, group in groups.items()
    }
    for path, group in groups.items():
        _check_definitions(files[path], group)
    files["registry.cpp"] = source("registry.cpp.j2", variants)
    manifest = {
        "banner": _banner("templates/*/variants.j2"),
        "needs": {each.op: list(each.needs) for each in variants},
        "files": [_manifest_entry(path, group) for path, group in groups.items()],
    }
    files["manifest.json"] = json.dumps(manifest, indent=2) + "\n"
    return files


def _check_definitions(text: str, group: list[Variant]) -> None:
    """The registry's symbols are weak, so a misnamed function would link, and read as not built."""
    for each in group:
        if f"namespace cudakern::{each.op} " not in text or f"{each.name}_kernel()" not in text:
            raise TemplateError(
                f"templates/{each.op}/{each.template} must define "
                f"`const Kernel& {each.name}_kernel()` in `namespace cudakern::{each.op}`"
            )


def _banner(template: str) -> str:
    return f"Generated from {template} by `python -m codegen`. Do not edit."


def _manifest_entry(path: str, group: list[Variant]) -> dict[str, object]:
    """What the build needs to know of a file, so that it imports no codegen."""
    first = group[0]
    if any(variant.starter != first.starter for variant in group):
        raise TemplateError(f"the variants of {path} must all be starters, or none")
    return {
        "path": path,
        "op": first.op,
        "architecture": first.architecture,
        "starter": first.starter,
        "tuned": first.tuned,
    }
