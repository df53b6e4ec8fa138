"""The manual's links, anchors and paths lead somewhere. Links to other sites are not followed."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKDOWN = MarkdownIt("commonmark").enable("table")


def inline_tokens(page):
    return [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]


@cache
def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    tokens, seen, found = MARKDOWN.parse(page.read_text()), Counter(), set()
    for heading in (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"):
        text = "".join(child.content for child in heading.children)
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def broken_links(page, root):
    def is_sound(link):
        parts = urlsplit(link)
        if parts.scheme:
            return True
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        if not (target.exists() and target.is_relative_to(root)):
            return False
        return not parts.fragment or (target.suffix == ".md" and unquote(parts.fragment) in anchors(target))

    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens(page)]
    return [link for link in links if link and not is_sound(link)]


def missing_paths(page, root):
    """A word in backticks is taken for a path if it has a slash, and starts in the root or ends in `.py`.

    A path may also be written from within a code folder, as `core/wire.py` is.
    """
    folders = [it for it in root.iterdir() if it.is_dir() and not it.name.startswith(".")]
    words = [word for token in inline_tokens(page) if token.type == "code_inline" for word in token.content.split()]
    paths = [word.partition("::")[0] for word in words if re.fullmatch(r"\w[\w-]*/[\w./*-]*(::\w+)?", word)]
    ours = [path for path in paths if path.endswith(".py") or root / path.partition("/")[0] in folders]
    return [path for path in ours if not any(any(base.glob(path)) for base in (root, *folders))]


every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@every_page
def test_links_and_their_anchors_exist(page):
    assert broken_links(page, ROOT) == []


@every_page
def test_paths_in_backticks_exist(page):
    assert missing_paths(page, ROOT) == []


@pytest.fixture
def root(tmp_path):
    (tmp_path / "outside.md").touch()
    (root := tmp_path / "project").mkdir()
    (root / "code/core").mkdir(parents=True)
    (root / "code/core/wire.py").touch()
    (root / "other.md").write_text("# `GET /status`\n## vLLM's flags\n## Twice\n## Twice\n```sh\n# Comment\n```\n")
    return root


def test_only_broken_links_are_reported(root):
    sound = ["#own", "other.md#get-status", "other.md#vllms-flags", "other.md#twice-1", "code/", "https://a.example/#b"]
    broken = ["#gone", "gone.md", "other.md#twice-2", "other.md#comment", "../outside.md"]
    rows = "".join(f"| [text]({link}) |\n" for link in sound + broken)
    (page := root / "page.md").write_text(f"# Own\n\n| Link |\n|---|\n{rows}\n![](gone.png) `[code](gone)`\n")
    assert broken_links(page, root) == [*broken, "gone.png"]


def test_only_missing_paths_are_reported(root):
    sound = "`code/core/` `core/wire.py` `code/*/wire.py::Name` `Qwen/Qwen3-8B` `/v1/models` `~/.codex/config.toml`"
    (page := root / "page.md").write_text(f"{sound} `code/gone/` `pytest core/gone.py`\n")
    assert missing_paths(page, root) == ["code/gone/", "core/gone.py"]
