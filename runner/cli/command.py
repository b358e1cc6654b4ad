"""What a command is made of, built-in or a plug-in's: shared arguments, and `reporting`.

A command is a typer function. A plug-in lists it under `[commands]` in its plugin.toml:

    def count(run: Run, as_json: Json = False, debug: Debug = False) -> None:
        with reporting(as_json, debug) as report:
            report.output.line("3 files")
            report.document({"files": 3})
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from runner.common.processes.imports import importing
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.display.output import Output
    from runner.store.records import Outcome


Run = Annotated[
    str,
    Argument(
        metavar="RUN", help="A folder, name or id prefix, or `last`. Of a sweep, the best trial."
    ),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[OVERRIDES]...", help="key=value, group=option, +new=1 or ~key."),
]
ConfigDir = Annotated[
    list[str] | None,
    Option(
        "--config-dir",
        "-cd",
        "--config-path",
        help="A folder to search before ./conf. If repeated, the later wins.",
    ),
]
Imports = Annotated[
    list[str] | None,
    Option(
        "--import",
        metavar="MODULE",
        help="Import it first, for its resolvers and ConfigStore entries.",
    ),
]
ConfigName = Annotated[
    str | None, Option("--config-name", "-cn", help="The primary config, if not config.yaml.")
]
StoredCode = Annotated[
    bool, Option("--stored-code", help="Use the run's copy of your code, not today's files.")
]
NewCode = Annotated[
    bool, Option("--new-code", help="Use today's files, not the run's copy of your code.")
]
Trust = Annotated[bool, Option("--trust", help="Run the code of a run that was made elsewhere.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
Debug = Annotated[bool, Option("--debug", help="Show whole tracebacks.")]


@dataclass
class Reporter:
    """A command's two outlets: text for people, and one JSON document for programs."""

    output: Output
    """Lines, tables and warnings. With --json they go to stderr."""
    stdout: IO[str]
    as_json: bool
    debug: bool

    def document(self, content: object) -> None:
        """With --json, print the document on stdout. Otherwise do nothing."""
        from runner.common.files.addresses import with_addresses
        from runner.common.files.json_files import to_json

        if self.as_json and not self.output.muted:
            self.stdout.write(to_json(with_addresses(content)) + "\n")
            self.stdout.flush()

    def finish(self, outcome: Outcome) -> NoReturn:
        """Report how the work ended, and exit accordingly."""
        self.error(outcome.exception)
        self.document(outcome)
        raise typer.Exit(outcome.exit_code)

    def error(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, KeyboardInterrupt):
            from runner.common.debugger import POST_MORTEM, post_mortem

            self.output.error(error, self.debug)
            if POST_MORTEM.get() and not self.output.muted:
                post_mortem(error, self.output.note)


@contextmanager
def reporting(as_json: bool = False, debug: bool = False) -> Iterator[Reporter]:
    """Turn the errors of a command's body into messages and exit codes.

    A `RunnerError` is shown by its message alone, and any other with the user's frames. With
    `as_json`, whatever is printed goes to stderr, so that the document has stdout to itself.
    """
    with importing():
        from runner.common.failures import exit_code
        from runner.common.findings import allow
        from runner.display.output import Output

    stdout = sys.stdout
    if hasattr(stdout, "reconfigure"):
        stdout.reconfigure(errors="backslashreplace")  # An ASCII locale can't print every name.
    if as_json:
        # Redirect the descriptor, to catch what users' code and its child processes print too.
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


def trusting(trust: bool) -> AbstractContextManager[None]:
    """Apply `--trust` inside the block."""
    with importing():
        from runner.experiment.provenance.trust import granted

    return granted(trust)


def with_imports(words: list[str] | None, modules: list[str] | None) -> list[str]:
    """`--import` as the override that it stands for, so that runs and sweeps store it."""
    return [*(words or []), *(f"+imports={module}" for module in modules or [])]


def take_run(words: list[str], required: bool = False) -> tuple[str, list[str]]:
    """Split words, in any order, into the run ("" if none is named) and the overrides."""
    for number, word in enumerate(words):
        if _may_be_run(word, before=words[number - 1] if number else ""):
            return word, words[:number] + words[number + 1 :]
    if required:
        raise UserError("Name the run: its folder, name or id, or `last`. `runner ls` lists them.")
    return "", words


def _may_be_run(word: str, before: str) -> bool:
    from runner.store.places import is_folder

    if "=" in word or word.startswith("~/"):
        return is_folder(word)
    # Rule out a deletion, a flag, and the tail of a value that the shell split at a space.
    return not word.startswith(("~", "-")) and not before.endswith((",", "="))
