"""The arguments of `runner chat`. This module imports no torch, so that its help comes at once."""

import sys
from typing import Annotated

from typer import Option

from runner.cli import command
from runner.cli.inference import Weights


def chat(
    run: command.Run,
    overrides: command.Overrides = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system prompt, in place of the run's own.")
    ] = None,
    weights: Weights = None,
    as_json: command.Json = False,
    debug: command.Debug = False,
    new_code: command.NewCode = False,
    trust: command.Trust = False,
) -> None:
    """Talk with a run's language model. Each line is a message, and /new starts again."""
    with command.reporting(as_json, debug) as report:
        from runner.display.output import Output
        from runner.inference.reopen import using_run

        run, words = command.take_run([run, *(overrides or [])], required=True)
        notes = Output(sys.stderr)  # Only the replies go to stdout.
        with using_run("chat", run, words, notes, weights, new_code, trust) as opened:
            from runner.domains.language.conversation import converse

            report.document(converse(opened, system, report.output, notes))
