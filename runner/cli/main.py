"""The `runner` command. A subcommand is imported and built only when it is the one named."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, cast

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup

from runner.common import plugins
from runner.common.plugins import Extension
from runner.common.processes.imports import importing
from runner.errors import ConfigError
from runner.version import __version__

_BUILT_IN = {
    "train": ("training:train", "Train a model."),
    "resume": ("training:resume", "Continue a run or a sweep where it stopped."),
    "rerun": ("training:rerun", "Train again, as a new run, from a run's config and stored code."),
    "sweep": (
        "training:sweep",
        "Train many models: key=a,b tries both. A YAML file may give the search space.",
    ),
    "eval": ("inference:evaluate", "Score a run's weights, on its own data or on data.path=FILE."),
    "explain": (
        "inference:explain",
        "Show each column's importance, calibration, thresholds and errors by segment.",
    ),
    "predict": ("inference:predict", "Write a run's predictions for new rows, images or arrays."),
    "export": ("inference:export", "Write a run's model as a file that loads without runner."),
    "init": ("init:init", "Write a starter project, with its own model and data."),
    "summary": ("previews:summary", "Count a model's operators, layers, parameters and cost."),
    "preview": ("previews:preview", "Show rows of training as the model gets them."),
    "config": ("previews:config", "Print the composed config."),
    "ls": ("results:ls", "List runs and sweeps, with the settings that differ."),
    "show": ("results:show", "Show a run's results and curves, or a sweep's leaderboard."),
    "compare": (
        "results:compare",
        "Put runs side by side, or test groups of repeats against one another.",
    ),
    "report": ("reports:report", "Write one HTML file, which works offline, about runs or sweeps."),
    "plot": ("reports:plot", "Draw curves, with bands over repeats, as a figure for a paper."),
    "tag": ("housekeeping:tag", "Tag runs or sweeps. `runner ls tag=TAG` finds them."),
    "note": ("housekeeping:note", "Write a note on a run or sweep."),
    "rm": (
        "housekeeping:rm",
        "Remove runs or sweeps, after listing them and asking. A live run is never removed.",
    ),
    "cache": (
        "housekeeping:cache",
        "Show the size of the prepared data, which runs make again when they need it.",
    ),
}
"""Each command's function in this package, and its help."""


def main(words: Sequence[str] | None = None) -> None:
    """Run the command line, which is the process's own by default, and exit."""
    words = list(sys.argv[1:] if words is None else words)
    if words[:1] in (["--debug"], ["--pdb"]):  # Accepted before the subcommand too.
        words = [*words[1:], words[0]]
    if _is_completing():
        from runner.cli.completion import prepare_environment

        prepare_environment()
    try:
        app(words, prog_name="runner")
    except Exception as error:  # A plug-in is broken. Commands report their own errors.
        from runner.common.failures import exit_code
        from runner.display.output import Output

        Output(sys.stderr).error(error, debug="--debug" in words)
        sys.exit(exit_code(error))


def commands() -> dict[str, Extension]:
    """Every command by name, runner's own and then the plug-ins', without importing any."""
    added = plugins.extensions("commands")
    if clashing := sorted(added.keys() & _BUILT_IN.keys()):
        raise ConfigError(
            f"A plug-in has '{clashing[0]}' under [commands], for {added[clashing[0]].target}, but "
            f"`runner {clashing[0]}` is a built-in command. Rename it, or uninstall the plug-in."
        )
    own = {name: Extension(f"runner.cli.{at}", text) for name, (at, text) in _BUILT_IN.items()}
    return own | added


def load_command(name: str) -> TyperCommand:
    """Import a command's function, and build its arguments and flags from the signature."""
    entry = commands()[name]
    with importing():
        command = _built(cast(Callable[..., None], entry.load()), name, entry.help)
    if any("OVERRIDES" in str(parameter.metavar) for parameter in command.params):
        # A mistyped flag then reaches the override parser, which knows what was probably meant.
        command.context_settings["ignore_unknown_options"] = True
    if any(parameter.name in ("trust", "imports") for parameter in command.params):
        command.params += _built(_has_pdb).params
    if _is_completing():
        from runner.cli.completion import add_completers

        add_completers(command)
    return command


def _set_post_mortem(value: bool) -> None:
    from runner.common.debugger import POST_MORTEM

    POST_MORTEM.set(value)


_PDB = Option("--pdb", callback=_set_post_mortem, expose_value=False, help="Debug a failure.")


def _has_pdb(pdb: Annotated[bool, _PDB] = False) -> None:
    """Lends its flag to each command that runs the user's code."""


def _built(function: Callable[..., None], name: str = "", about: str = "") -> TyperCommand:
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, help=function.__doc__ or about)(function)
    return cast(TyperCommand, typer.main.get_command(single))


def _is_completing() -> bool:
    return bool(os.environ.get("_RUNNER_COMPLETE"))


class _LazyGroup(TyperGroup):
    """Lists the commands by their names and help alone, and loads the one that is named."""

    def __init__(self, **options: object) -> None:
        super().__init__(**options)  # type: ignore[arg-type]
        for name, entry in commands().items():
            self.add_command(TyperCommand(name, help=entry.help))

    def resolve_command(  # type: ignore[override]
        self, ctx: typer.Context, args: list[str]
    ) -> tuple[str | None, TyperCommand | None, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, rest


app = typer.Typer(
    name="runner",
    cls=_LazyGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"runner {__version__}")
        raise typer.Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def _runner(version: Annotated[bool, _VERSION] = False) -> None:
    """An exact, fast experiment runner for PyTorch. Start with `runner train`."""
