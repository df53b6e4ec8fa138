"""Users search the troubleshooting page for a message, so it must quote what the source really says."""

import ast
import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
VARIES = "…"


def quoted_messages():
    """What stands in backticks in the column before each row's remedy."""
    page = (ROOT / "docs/operating/troubleshooting.md").read_text()
    rows = [line.split("|")[1:-1] for line in page.splitlines() if line.startswith("| ")]
    return [message for row in rows for message in re.findall(r"`(.+?)`", row[-2])]


def strings_in(file):
    """The parser has joined the literals that wrap over lines. The part that varies is spelt as on the page."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else VARIES for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value.replace("{}", VARIES)


def test_each_quoted_message_is_in_the_source():
    folders = os.walk(ROOT / "kvrelay", followlinks=True)
    files = [Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py")]
    source = "\n".join(text for file in files for text in strings_in(file))
    messages = quoted_messages()
    assert len(messages) > 20
    assert [message for message in messages if message not in source] == []
