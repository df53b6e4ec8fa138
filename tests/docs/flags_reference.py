"""The manual's two generated pages. `python -m tests.docs.flags_reference` writes them, as after a change to a flag."""

from itertools import chain, groupby
from pathlib import Path

import typer

from kvrelay.cli.app import app
from kvrelay.core import config, vllm_settings
from kvrelay.core.config_values import VLLM_VALUES
from kvrelay.core.vllm import engine_flags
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

A `vllm serve` command line or config file mostly works as it is. This page covers vLLM 0.32 to 0.36.

```sh
kvrelay serve --model Qwen/Qwen3-8B --max_model_len 32k --dtype half --enable-auto-tool-choice
```

A flag that [kvrelay has too](flags.md#kvrelay-serve) works with `-` or `_`, and vLLM's names for parsers work.
In a number of tokens, `32k` is 32,000, `32K` is 32,768, and `auto` leaves the choice to the server."""

VLLM_ENGINE = """\
## With `--engine vllm`

A flag of vLLM's engine is passed on to it, from the command line or as a key of the config file.

```sh
kvrelay serve Qwen/Qwen3-30B-A3B --engine vllm --quantization fp8 --enable-expert-parallel \\
    --decode-vllm-args '--data-parallel-size 4 --max-num-seqs 512'
```

`--vllm-args` takes such flags for both pools, and `--prefill-vllm-args` and `--decode-vllm-args` for one. They also
take flags that kvrelay does not know. Each is split as a shell would, so JSON needs single quotes around it. In a
config file, each may be a list. In `kvrelay apply`, a key of vLLM's changes that one flag, and
`vllm-args` replaces them all.

Where kvrelay has the same flag, such as `--dtype` or `--tensor-parallel-size`, give kvrelay's. These may be given in
either place, but not in both: {per_pool}. Left out, the limits and the block size are vLLM's defaults.
`--load-format`, `--quantization` and `--kv-cache-dtype` take any of vLLM's values.
`--speculative-config` and `--spec-*` are refused beside [kvrelay's own flags](../models/vllm.md#speculation).
In `--vllm-args`, `--language-model-only` and `--mm-processor-kwargs` [turn images off](../models/vllm.md#images).

These flags of kvrelay's are refused: `--transfer tcp`, {unusable}. `--kv-offloading-*` needs `--disagg never`.

The flags of vLLM's HTTP server are refused in `--vllm-args`. Given directly, they are treated as with the native
engine. The flags below are not passed on either. `*` stands for any text."""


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
    values = [(f"`{config.flag_name(field)} {theirs}`", f"`{ours}`") for (field, theirs), ours in VLLM_VALUES.items()]
    for theirs, value in ("language-model-only", None), ("limit-mm-per-prompt.image", "N"):
        ours = " ".join(vllm_flags.translated(theirs, value))
        values.append((f"`--{theirs}{f' {value}' if value else ''}`", f"`--{ours}`"))
    *refused, _ = reason_rows(vllm_flags._REFUSED)  # The last entry is patterns for all the rest, with no advice.
    per_pool, unusable = (
        ", ".join(f"`{config.flag_name(field)}`" for field in fields)
        for fields in (vllm_settings.PER_POOL_FIELDS, chain(*vllm_settings.UNUSABLE.values(), config.TIER_FIELDS))
    )
    parts = [
        VLLM_OPENING,
        "## Other spellings",
        table(("vLLM's", "Stands for"), renamed + values),
        VLLM_ENGINE.format(per_pool=per_pool, unusable=unusable),
        table(("Flags", "Why, or what to do"), reason_rows(engine_flags.CONFLICTS)),
        "## With the native engine",
        "### Not needed",
        "The server starts, with a warning that the flag has no effect. Where a value is shown, any other is refused.",
        table(("Flags", "Why"), reason_rows(vllm_flags._UNNEEDED)),
        "### Refused",
        "These stop the command, as does any other flag that kvrelay lacks.",
        table(("Flags", "Why, or what to do"), refused),
        NOTICE,
    ]
    return "\n\n".join(parts) + "\n"


PAGES = {"flags.md": flags_page, "vllm-flags.md": vllm_page}

if __name__ == "__main__":
    for page, build in PAGES.items():
        (REFERENCE / page).write_text(build())
