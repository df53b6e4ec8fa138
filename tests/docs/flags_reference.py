"""The manual's two generated pages. `python -m tests.docs.flags_reference` writes them, as after a change to a flag."""

from itertools import groupby
from pathlib import Path

import typer

from kvrelay.cli.app import app
from kvrelay.core import config
from kvrelay.core.vllm import flags as vllm_flags

REFERENCE = Path(__file__).parents[2] / "docs/reference"
NOTICE = "<!-- Written by `python -m tests.docs.flags_reference`. -->"

FLAGS_OPENING = """\
# Flags

This page lists the flags of every command. [Configuration](../deploying/configuration.md) explains those of `serve`.

```sh
kvrelay serve --help    # the same list, in the terminal
kvrelay --version
```

A switch is off unless its row says otherwise. A flag with `...` after it may be repeated."""

VLLM_OPENING = """\
# Coming from vLLM

A `vllm serve` command line or config file mostly works as it is. This page covers vLLM 0.36.

```sh
kvrelay serve --model Qwen/Qwen3-8B --max_model_len 32k --dtype half --enable-auto-tool-choice
```

A flag that [kvrelay has too](flags.md#kvrelay-serve) works with `-` or `_`, and vLLM's names for parsers work.
In a number of tokens, `32k` is 32,000, `32K` is 32,768, and `auto` leaves the choice to the server."""


def table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def commands(group, prefix):
    for name, command in getattr(group, "commands", {}).items():
        yield f"{prefix} {name}", command
        yield from commands(command, f"{prefix} {name}")


def flag_row(option):
    shape = option.metavar or ""
    choices = f" {shape}" if "|" in shape or shape == "FILE" else " ..." if option.multiple else ""
    default = f" Default: {option.default}." if option.default else ""  # Flags from settings have theirs in the help.
    return f"`{option.opts[0]}{choices}`", option.help.replace("*", r"\*") + default


def heading_of(option):
    return option.rich_help_panel or ""


def command_section(name, command, homes):
    """`homes` has the command under which each row stands. A later command with the same flag only names it."""
    arguments = [(it.metavar or it.name).upper() for it in command.params if it.param_type_name == "argument"]
    parts = [f"## {name}", f"`{' '.join([name, *arguments])}`: " * bool(arguments) + command.get_short_help_str(200)]
    own, shared = [], {}
    for option in (it for it in command.params if it.param_type_name == "option"):
        home = homes.setdefault(flag_row(option), name)
        (own if home == name else shared.setdefault(home, [])).append(option)
    if name == "kvrelay serve":  # Only it has enough flags to need the topics.
        for heading, options in groupby(sorted(own, key=lambda it: bool(heading_of(it))), heading_of):
            parts.append(table((heading or "Flag", "Meaning"), map(flag_row, options)))
    elif own:
        parts.append(table(("Flag", "Meaning"), map(flag_row, own)))
    for home, options in shared.items():
        names = ", ".join(f"`{option.opts[0]}`" for option in options)
        parts.append(f"As for [`{home.removeprefix('kvrelay ')}`](#{home.replace(' ', '-')}): {names}.")
    return "\n\n".join(parts)


def flags_page():
    homes = {}
    sections = [command_section(*each, homes) for each in commands(typer.main.get_command(app), "kvrelay")]
    return "\n\n".join([FLAGS_OPENING, *sections, NOTICE]) + "\n"


def vllm_spelling(entry):
    name, _, value = entry.partition("=")
    is_short = (len(name) <= 3 and name != "uds") or name.startswith(("O[", "dp"))  # vLLM gives these one dash.
    return f"`{'-' if is_short else '--'}{name}{'' if value in ('', '*') else f'={value}'}`"


def reason_rows(reasons):
    for reason, entries in reasons.items():
        sentence = reason if reason.startswith(("kvrelay", "llguidance")) else reason[0].upper() + reason[1:]
        yield ", ".join(map(vllm_spelling, entries.split())), f"{sentence}."


def vllm_page():
    renamed = [(vllm_spelling(theirs), f"`--{ours}`") for theirs, ours in vllm_flags.RENAMED.items()]
    values = [
        (f"`{config.flag_name(field)} {theirs}`", f"`{ours}`") for (field, theirs), ours in config._VLLM_VALUES.items()
    ]
    *refused, _ = reason_rows(vllm_flags._REFUSED)  # The last entry is patterns for all the rest, with no advice.
    parts = [
        VLLM_OPENING,
        "## Other spellings",
        table(("vLLM's", "Stands for"), renamed + values),
        "## Not needed",
        "The server starts, with a warning that the flag has no effect. Where a value is shown, any other is refused.",
        table(("Flags", "Why"), reason_rows(vllm_flags._UNNEEDED)),
        "## Refused",
        "These stop the command, as does any other flag that kvrelay lacks. `*` stands for any text.",
        table(("Flags", "Why, or what to do"), refused),
        NOTICE,
    ]
    return "\n\n".join(parts) + "\n"


PAGES = {"flags.md": flags_page, "vllm-flags.md": vllm_page}

if __name__ == "__main__":
    for page, build in PAGES.items():
        (REFERENCE / page).write_text(build())
