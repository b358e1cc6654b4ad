"""The `runner` command. Each subcommand imports what it needs only when it runs."""

import os
import sys
from typing import Annotated

import typer

from runner.cli import (
    compare,
    config,
    evaluate,
    export,
    init,
    ls,
    predict,
    report,
    resume,
    show,
    summary,
    sweep,
    train,
)
from runner.cli.common import TAKES_OVERRIDES
from runner.version import __version__

app = typer.Typer(
    name="runner",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("train", context_settings=TAKES_OVERRIDES)(train.train)
app.command("resume", context_settings=TAKES_OVERRIDES)(resume.resume)
app.command("sweep", context_settings=TAKES_OVERRIDES)(sweep.sweep)
app.command("eval", context_settings=TAKES_OVERRIDES)(evaluate.evaluate)
app.command("predict", context_settings=TAKES_OVERRIDES)(predict.predict)
app.command("export", context_settings=TAKES_OVERRIDES)(export.export)
app.command("init")(init.init)
app.command("summary", context_settings=TAKES_OVERRIDES)(summary.summary)
app.command("config", context_settings=TAKES_OVERRIDES)(config.config)
app.command("ls")(ls.ls)
app.command("show")(show.show)
app.command("compare")(compare.compare)
app.command("report")(report.report)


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
