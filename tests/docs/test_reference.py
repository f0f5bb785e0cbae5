"""The interface's page is complete, and no link is broken."""

import inspect
import re

import pytest

import cudakern as ck
from tests.docs.pages import PAGES, tokens

PUBLIC = {name: getattr(module, name) for module in (ck, ck.nn) for name in module.__all__}
PUBLIC = {name: each for name, each in PUBLIC.items() if name == getattr(each, "__name__", "")}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_stands_with_its_signature(name):
    signature = inspect.signature(PUBLIC[name])
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    text = text.replace("'", '"').replace("1e-05", "1e-5")
    spans = [token.content for token in tokens(PAGES["api.md"]) if token.type == "code_inline"]
    # Several names may share the signature that follows them.
    after = spans[spans.index(name) :] if name in spans else []
    shared = next((span for span in after if "(" in span), "")
    assert name + text in spans or shared == text


def anchors(path):
    found = tokens(path)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for token in tokens(PAGES[page]):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            target = PAGES[page].parent / name if name else PAGES[page]
            assert target.exists() and (not anchor or anchor in anchors(target)), link
