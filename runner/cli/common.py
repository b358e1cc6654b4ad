"""The flags that commands share, and the rule that --json has stdout to itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from runner.display.output import Output
    from runner.store.records import Result

Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's folder, name or id prefix, or `last`.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDES]...", help="key=value, group=option, +new=1 or ~key."),
]
ConfigDir = Annotated[
    str | None,
    typer.Option("--config-dir", "-cd", "--config-path", help="A folder to search before ./conf."),
]
ConfigName = Annotated[
    str | None, typer.Option("--config-name", "-cn", help="The primary config, if not config.yaml.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show whole tracebacks.")]

TAKES_OVERRIDES = {"ignore_unknown_options": True}
"""A mistyped flag then reaches the override parser, which knows what was probably meant."""


@dataclass
class Report:
    output: Output
    """For people. With --json it goes to stderr."""
    stdout: IO[str]
    as_json: bool
    debug: bool

    def document(self, content: Any) -> None:
        from runner.common.files import to_json

        if self.as_json and not self.output.muted:
            self.stdout.write(to_json(content) + "\n")
            self.stdout.flush()

    def error(self, error: BaseException) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.output.error(error, self.debug)

    def finish(self, result: Result) -> None:
        """Report how a run ended, and exit accordingly."""
        if result.exception is not None:
            self.error(result.exception)
        self.document(result)
        raise typer.Exit(result.exit_code)


@contextmanager
def reporting(as_json: bool = False, debug: bool = False) -> Iterator[Report]:
    """Every command's body runs inside this. It turns errors into messages and exit codes."""
    from runner.display.output import Output

    stdout = sys.stdout
    if hasattr(stdout, "reconfigure"):
        stdout.reconfigure(errors="backslashreplace")  # For an ASCII locale.
    if as_json:
        # By descriptor, to catch what users' code and its child processes print as well.
        stdout.flush()
        stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
    report = Report(Output(sys.stderr if as_json else stdout), stdout, as_json, debug)
    try:
        with report.output.showing_warnings():
            yield report
    except typer.Exit:
        raise
    except (Exception, KeyboardInterrupt) as error:
        from runner.common.failures import exit_code

        report.error(error)
        raise typer.Exit(exit_code(error)) from None
