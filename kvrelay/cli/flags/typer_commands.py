"""Subclasses of typer's commands: they rewrite the arguments, group the help under headings, and print our errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from kvrelay.cli.flags.arguments import Arguments
from kvrelay.cli.flags.from_settings import warn
from kvrelay.cli.terminal.safe_text import printable
from kvrelay.core.errors import StartupError

PASSED_ON = "kvrelay.passed_on"  # In a context's `meta`: the flags that are for vLLM's engine.


class Root(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with _plain_errors(status=1):
            return super().invoke(ctx)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _rewritten(self, ctx, args))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_flags(self, ctx, formatter)

    def get_short_help_str(self, limit: int = 0) -> str:
        return super().get_short_help_str(200)  # The whole first sentence, which is then wrapped.


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _rewritten(self, ctx, args))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_flags(self, ctx, formatter)
        self.format_commands(ctx, formatter)


class CommandWithBareSweep(Command):
    """Turns a bare `--sweep` into `--sweep 0`, because typer has no flag whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--sweep" in args:
            after = args.index("--sweep") + 1
            if after == len(args) or not args[after].lstrip("-").isdigit():
                args = [*args[:after], "0", *args[after:]]
        return super().parse_args(ctx, args)


@contextmanager
def _plain_errors(status: int) -> Iterator[None]:
    """Ends the command with a `StartupError`'s message, and no traceback."""
    try:
        yield
    except StartupError as error:
        typer.echo(printable(f"error: {error}"), err=True)
        raise typer.Exit(status) from None


def _rewritten(command: Command | Group, ctx: Any, args: list[str]) -> list[str]:
    arguments = Arguments(command.get_params(ctx), warn, has_subcommands=isinstance(command, Group))
    with _plain_errors(status=2):
        rewritten = arguments.rewrite(args)
    ctx.meta[PASSED_ON] = arguments.passed_on
    return rewritten


def _write_flags(command: Command | Group, ctx: Any, formatter: Any) -> None:
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for param in command.get_params(ctx):
        if record := param.get_help_record(ctx):
            heading = getattr(param, "rich_help_panel", None) or "Options"
            sections.setdefault(heading if param.param_type_name == "option" else "Arguments", []).append(record)
    for heading, records in sections.items():
        if records:
            with formatter.section(heading):
                formatter.write_dl(records)
