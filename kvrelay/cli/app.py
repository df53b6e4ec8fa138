"""Declares the commands and their flags. Each imports its code only when it runs, so that `--help` is quick."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.replay.settings import PROFILE_FLAGS, REPLAY_FLAGS, ReplaySettings
from kvrelay.cli.flags.admin_settings import TRIAL_FLAGS, ClusterChoice, ScaleSettings
from kvrelay.cli.flags.batch_settings import BATCH_FLAGS, BatchSettings
from kvrelay.cli.flags.chat_settings import ChatSettings
from kvrelay.cli.flags.from_settings import checked_settings, client_settings, flags_from, warn
from kvrelay.cli.flags.status_settings import STATUS_FLAGS, StatusSettings
from kvrelay.cli.flags.typer_commands import PASSED_ON, Command, CommandWithBareSweep, Group, Root
from kvrelay.core.config import ENV_PREFIX, ServeConfig, variable_name
from kvrelay.core.config_sources import Given, load_config, read_config_file
from kvrelay.core.errors import StartupError

_Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of serve's settings.")]
_Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with plots.")]

app = typer.Typer(
    cls=Root,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long names off.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_bench = typer.Typer(cls=Group, subcommand_metavar="[compare FILE...]")
app.add_typer(_bench, name="bench")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"kvrelay {version('kvrelay')}")
        raise typer.Exit


@app.callback()
def _kvrelay(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A disaggregated LLM serving cluster."""


@app.command(cls=Command)
@flags_from(ServeConfig)
def serve(context: typer.Context, config: _Config = None, **flags: Any) -> None:
    """Serve MODEL on this machine or on --ray-address, until Ctrl-C.

    Each flag is also a key in the --config file, and a variable such as KVRELAY_PORT. One that takes TEXT... may
    be repeated. vLLM's spellings work too, such as --model and -tp.
    """
    from kvrelay.cli.commands.serve import run_cluster
    from kvrelay.core.process.streams import make_output_lossy

    make_output_lossy()
    known = {variable_name(field) for field in ServeConfig.model_fields}
    for name in sorted(os.environ):
        if name.startswith(ENV_PREFIX) and name not in known:
            warn(f"{name} is not a setting, and has no effect.")
    raise typer.Exit(run_cluster(load_config(flags, os.environ, config, warn, context.meta[PASSED_ON])))


@app.command(cls=Command)
@flags_from(ChatSettings)
def chat(**flags: Any) -> None:
    """Chat with a running server. From a pipe, each line is a turn."""
    from kvrelay.cli.commands.chat import run_chat

    raise typer.Exit(run_chat(client_settings(ChatSettings, flags)))


@app.command(cls=Command)
@flags_from(ClusterChoice)
@flags_from(StatusSettings, STATUS_FLAGS)
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print GET /status, in place of the tables.")] = False,
    **flags: Any,
) -> None:
    """Show a running cluster's pools, traffic and recent requests. Exits with 1 unless it is ready."""
    from kvrelay.cli.commands.find_cluster import find_url
    from kvrelay.cli.commands.status import run_status

    url = find_url(_cluster_choice(flags))
    raise typer.Exit(run_status(client_settings(StatusSettings, flags | {"url": url}), as_json))


@app.command(cls=Command)
@flags_from(ClusterChoice)
@flags_from(ScaleSettings)
def scale(**flags: Any) -> None:
    """Resize a running cluster's pools, with no failed request. It takes Ray's credentials."""
    from kvrelay.cli.commands.scale import run_scale

    run_scale(_cluster_choice(flags), checked_settings(ScaleSettings, flags))


@app.command(cls=Command)
@flags_from(ClusterChoice)
def apply(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The settings to change, as for serve.")] = None,
    allow_downtime: Annotated[
        bool, typer.Option("--allow-downtime", help="Stop the last old worker first, if no new one fits beside it.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Go back from the change under way, or the last one.")] = False,
    **flags: Any,
) -> None:
    """Change a running cluster's settings or model, with no failed request. It takes Ray's credentials.

    A setting that the file does not name keeps its value, and null resets one. Exits with 1 if the change fails.
    """
    from kvrelay.cli.commands.apply import run_apply

    if (config is None) != undo:
        raise StartupError("Give either --config FILE or --undo.")
    named = read_config_file(config) if config else {}
    run_apply(_cluster_choice(flags, named), config, named, allow_downtime)


@app.command(cls=Command)
@flags_from(ClusterChoice)
@flags_from(ServeConfig, TRIAL_FLAGS, "For a trial cluster")
def doctor(**flags: Any) -> None:
    """Check devices, versions and kernels, and measure the links between workers.

    With no cluster running, it starts a trial one.
    """
    from kvrelay.cli.commands.doctor import run_doctor

    raise typer.Exit(run_doctor(_cluster_choice(flags), flags))


def _cluster_choice(flags: dict[str, Any], file: Given | None = None) -> ClusterChoice:
    """Takes its flags out of `flags`. Variables, and then a config file, count only if no flag gives an address."""
    given = {name: value for name in ClusterChoice.model_fields if (value := flags.pop(name)) is not None}
    names = () if given.keys() & {"url", "port"} else ("ray_address", "name")
    in_file = {name: value for name, (value, _) in (file or {}).items()}
    variables = {name: os.environ.get(variable_name(name)) or in_file.get(name) for name in names}
    return checked_settings(ClusterChoice, variables | given)


@_bench.callback(invoke_without_command=True)
@flags_from(BenchSettings)
def bench(
    context: typer.Context,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the run as JSON.")] = None,
    html: _Html = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the run as JSON, in place of the table.")] = False,
    **flags: Any,
) -> None:
    """Load-test any OpenAI-compatible server."""
    from kvrelay.cli.commands.bench import run_bench

    if context.invoked_subcommand is None:
        raise typer.Exit(run_bench(client_settings(BenchSettings, flags), save, html, as_json))
    if save or html or as_json or any(value is not None for value in flags.values()):
        raise StartupError("`compare` starts no run, and takes no flag before it. Put --html after it.")


@_bench.command(cls=Command)
def compare(
    files: Annotated[list[Path], typer.Argument(help="Runs that --save wrote.", show_default=False)], html: _Html = None
) -> None:
    """Put saved runs side by side."""
    from kvrelay.cli.commands.bench import compare_runs

    compare_runs(files, html)


@app.command(cls=CommandWithBareSweep)
@flags_from(ReplaySettings)
@flags_from(ServeConfig, REPLAY_FLAGS)
def replay(
    config: _Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, in place of the table.")] = False,
    **flags: Any,
) -> None:
    """Predict how a cluster would serve TRACE: the real router, scheduler and block pool, in virtual time."""
    from kvrelay.cli.commands.replay import run_replay

    settings = checked_settings(ReplaySettings, {name: flags.pop(name) for name in ReplaySettings.model_fields})
    raise typer.Exit(run_replay(settings, flags, config, as_json))


@app.command(cls=Command)
@flags_from(ServeConfig, PROFILE_FLAGS)
def profile(
    save: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path("profile.json"), **flags: Any
) -> None:
    """Time one worker of MODEL on this machine, for `kvrelay replay --profile`."""
    from kvrelay.cli.commands.replay import run_profile

    run_profile(load_config(flags, {}), save)


@app.command(cls=Command)
@flags_from(BatchSettings, BATCH_FLAGS)
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="The requests, as JSON lines.", show_default=False)],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Gets a result for each line.", show_default=False)],
    **flags: Any,
) -> None:
    """Run a file in OpenAI's batch format against a server, at the lowest priority.

    The same command resumes a run that was stopped. Exits with 0 if every line succeeded, with 3 if every line has
    a result and some failed, and with 1 if the run could not finish.
    """
    from kvrelay.cli.commands.batch import run_batch

    raise typer.Exit(run_batch(client_settings(BatchSettings, flags), source, target))


@app.command(cls=Command)
def key(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="Its name in the tenants file.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print one object with tenant, key and digest.")] = False,
) -> None:
    """Print a new API key, and its digest for the tenants file. It writes no file."""
    from kvrelay.cli.commands.key import run_key

    run_key(tenant, as_json)


def main() -> None:
    app(prog_name="kvrelay")
