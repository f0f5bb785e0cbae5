"""Reads each family's `variants.j2` into checked records."""

import importlib
import traceback
from collections.abc import Callable
from pathlib import Path

import jinja2

from codegen.variant import TemplateError, Variant


def environment(templates: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(jinja: jinja2.Environment, template: str, **values: object) -> str:
    """Render a template. Any error is a `TemplateError` that names the template and the line."""
    try:
        return jinja.get_template(template).render(**values)
    except (TemplateError, jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename.endswith(".j2")]
        raise TemplateError(f"templates/{template}{''.join(lines[-1:])}: {error}") from error


def read_variants(templates: Path) -> list[Variant]:
    """Every family's variants, in the order in which they are listed."""
    variants: dict[str, Variant] = {}

    def collector(kind: type[Variant]) -> Callable[..., str]:
        def collect(**fields: object) -> str:
            variant = kind(**fields)  # type: ignore[arg-type]  # check() follows
            variant.check()
            if variant.name in variants:
                raise TemplateError(f"{variant.name} is listed twice")
            variants[variant.name] = variant
            return ""

        return collect

    jinja = environment(templates)
    for listing in sorted(templates.glob("*/variants.j2")):
        family = listing.parent.name
        template = f"{family}/variants.j2"
        calls = {name: collector(kind) for name, kind in _kinds(family).items()}
        if stray := render(jinja, template, **calls).strip():
            line = stray.splitlines()[0]
            raise TemplateError(f"templates/{template}: {line!r} is not inside {{{{ }}}}")
    return list(variants.values())


def _kinds(family: str) -> dict[str, type[Variant]]:
    module, path = f"codegen.families.{family}", f"codegen/families/{family}.py"
    try:
        records = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise TemplateError(f"templates/{family} needs {path}") from error
    if not hasattr(records, "KINDS"):
        raise TemplateError(f"{path} needs KINDS, the records that variants.j2 may call, by name")
    for kind in records.KINDS.values():
        if getattr(kind, "op", None) != family:
            raise TemplateError(f'{path}: {kind.__name__} needs op = "{family}"')
        if not getattr(kind, "template", "").endswith((".cu.j2", ".cpp.j2")):
            raise TemplateError(f"{path}: {kind.__name__} needs a .cu.j2 or .cpp.j2 as `template`")
    return dict(records.KINDS)
