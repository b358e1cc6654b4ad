"""How a command prints and exits. With --json, the document has stdout to itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, NoReturn

import typer

if TYPE_CHECKING:
    from runner.display.output import Output
    from runner.store.records import Outcome


@dataclass
class Reporter:
    output: Output
    """For people. With --json it goes to stderr."""
    stdout: IO[str]
    as_json: bool
    debug: bool

    def document(self, content: object) -> None:
        from runner.common.files.atomic import to_json

        if self.as_json and not self.output.muted:
            self.stdout.write(to_json(content) + "\n")
            self.stdout.flush()

    def finish(self, outcome: Outcome) -> NoReturn:
        """Report how the work ended, and exit accordingly."""
        if outcome.exception is not None:
            self.error(outcome.exception)
        self.document(outcome)
        raise typer.Exit(outcome.exit_code)

    def error(self, error: BaseException) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.output.error(error, self.debug)


@contextmanager
def reporting(as_json: bool = False, debug: bool = False) -> Iterator[Reporter]:
    """Every command's body runs inside this. It turns errors into messages and exit codes."""
    from runner.common.failures import exit_code
    from runner.common.findings import allow
    from runner.display.output import Output

    stdout = sys.stdout
    if hasattr(stdout, "reconfigure"):
        stdout.reconfigure(errors="backslashreplace")  # For an ASCII locale.
    if as_json:
        # By descriptor, to catch what users' code and its child processes print as well.
        stdout.flush()
        stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
    report = Reporter(Output(sys.stderr if as_json else stdout), stdout, as_json, debug)
    try:
        with report.output.showing_warnings(), allow(say=report.output.note):
            yield report
    except typer.Exit:
        raise
    except (Exception, KeyboardInterrupt) as error:
        report.error(error)
        raise typer.Exit(exit_code(error)) from None
