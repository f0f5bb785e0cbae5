"""The README, the changelog and the manual, as parsed Markdown."""

from markdown_it import MarkdownIt

from tests.fixtures.processes import ROOT

_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path for path in _PATHS}


def tokens(path):
    """Those of blocks, each followed by the inline ones that it holds."""
    blocks = MarkdownIt().enable("table").parse(path.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_blocks(page, language):
    fences = (token for token in tokens(PAGES[page]) if token.type == "fence")
    return [token.content for token in fences if token.info == language]
