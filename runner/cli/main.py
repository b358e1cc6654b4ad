"""The `runner` command. Each subcommand imports what it needs only when it runs."""

import os
import sys
from typing import Annotated

import typer

from runner.cli import (
    config,
    housekeeping,
    inference,
    init,
    plot,
    rerun,
    results,
    summary,
    training,
)
from runner.version import __version__

# A mistyped flag then reaches the override parser, which knows what was probably meant.
_TAKES_OVERRIDES = {"ignore_unknown_options": True}

app = typer.Typer(
    name="runner",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("train", context_settings=_TAKES_OVERRIDES)(training.train)
app.command("resume", context_settings=_TAKES_OVERRIDES)(training.resume)
app.command("rerun", context_settings=_TAKES_OVERRIDES)(rerun.rerun)
app.command("sweep", context_settings=_TAKES_OVERRIDES)(training.sweep)
app.command("eval", context_settings=_TAKES_OVERRIDES)(inference.evaluate)
app.command("explain", context_settings=_TAKES_OVERRIDES)(inference.explain)
app.command("predict", context_settings=_TAKES_OVERRIDES)(inference.predict)
app.command("export", context_settings=_TAKES_OVERRIDES)(inference.export)
app.command("init")(init.init)
app.command("summary", context_settings=_TAKES_OVERRIDES)(summary.summary)
app.command("config", context_settings=_TAKES_OVERRIDES)(config.config)
app.command("ls")(results.ls)
app.command("show")(results.show)
app.command("compare")(results.compare)
app.command("report")(results.report)
app.command("plot")(plot.plot)
app.command("tag")(housekeeping.tag)
app.command("note")(housekeeping.note)
app.command("rm")(housekeeping.rm)
app.command("cache")(housekeeping.cache)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"runner {__version__}")
        raise typer.Exit


@app.callback()
def _runner(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """An exact, fast experiment runner for PyTorch. Start with `runner train`."""


def main() -> None:
    if os.environ.get("_RUNNER_COMPLETE"):
        from runner.cli.completion import complete

        complete(app)
    words = sys.argv[1:]
    if words[:1] == ["--debug"]:  # Accepted before the subcommand too.
        words = [*words[1:], "--debug"]
    app(words, prog_name="runner")
