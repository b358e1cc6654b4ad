"""What runner notices about the user's data, code and settings.

There are three outcomes. `decide` reports the one right thing, which the caller then does.
`fail` stops the work, unless the user has allowed that check. `errors.warn` gives advice, and
never goes with a wrong result.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from runner.errors import UserError

ALL = "all"
"""The name that allows every check. Runs from before the checks existed get it."""

Finding = tuple[str | None, str]
"""The name of a failed check, or None for a decision, and the message."""


class CheckError(UserError):
    """Checks have failed. Going on would give a result that may be wrong."""


@dataclass
class Checks:
    """Collects findings, and raises for the failed checks that aren't allowed."""

    allowed: tuple[str, ...] = ()
    say: Callable[[str], None] | None = None
    """Reports a decision. None outside a command, where there is no config either."""
    held: list[Finding] | None = None
    """While this is a list, findings wait in it for `conclude`."""
    _said: set[str] = field(default_factory=set)

    def add(self, findings: Iterable[Finding]) -> None:
        if self.held is not None:
            self.held += findings
            return
        for decision in self._judge(findings):
            if self.say and decision not in self._said:
                self._said.add(decision)
                self.say(decision)

    def conclude(self) -> list[str]:
        """Raise for all the failed checks, or return the decisions. Later findings act at once."""
        held, self.held = self.held or [], None
        decisions = self._judge(held)
        self._said.update(decisions)
        return decisions

    def allows(self, check: str) -> bool:
        return check in self.allowed or ALL in self.allowed

    def _judge(self, findings: Iterable[Finding]) -> list[str]:
        distinct = list(dict.fromkeys(findings))
        if failed := [(name, text) for name, text in distinct if name and not self.allows(name)]:
            raise CheckError(self._message(failed))
        return [text for name, text in distinct if name is None]

    def _message(self, failed: Sequence[tuple[str, str]]) -> str:
        names = list(dict.fromkeys([*self.allowed, *(name for name, _ in failed)]))
        override = shlex.quote(f"allow=[{','.join(names)}]")
        if self.say is None:
            override = f"with runner.allow({', '.join(map(repr, names))}):"
        lines = [text for _, text in failed]
        if len(lines) > 1:
            lines = [f"{len(lines)} checks failed.", *(f"- {line}" for line in lines)]
        return "\n".join([*lines, f"To go on anyway: {override}"])


# Not a context variable: loaders' threads must report to the same place.
_active = Checks()


def fail(check: str, message: str) -> None:
    """Report that a check has failed. `message` gives the cause, then the setting that mends it.

    This returns if the check is allowed, or if findings are being gathered. So the caller goes on
    as it would for a user who has allowed it.
    """
    _active.add([(check, message)])


def decide(message: str) -> None:
    """Report a choice that was made for the user. A run's header shows it."""
    _active.add([(None, message)])


def is_allowed(check: str) -> bool:
    """Whether a costly check can be skipped. Never true while findings are being recorded."""
    return _active.allows(check)


@contextmanager
def allow(*checks: str, say: Callable[[str], None] | None = None) -> Iterator[None]:
    """Go on despite these checks, besides those that are allowed already."""
    with _using(_nested_checks(checks, say, None)):
        yield


@contextmanager
def gathering(
    allowed: Iterable[str] = (), say: Callable[[str], None] | None = None
) -> Iterator[Checks]:
    """Hold findings until `conclude` or the block's end, so that one message has them all."""
    with _using(_nested_checks(allowed, say, [])) as checks:
        try:
            yield checks
        except Exception:
            checks.conclude()  # A failed check is the likelier cause, and names its fix.
            raise
        held, checks.held = checks.held or [], None
        checks.add(held)


@contextmanager
def recording() -> Iterator[list[Finding]]:
    """Keep the findings of work whose result is cached, so that each use can `replay` them."""
    found: list[Finding] = []
    try:
        with _using(Checks(held=found)):
            yield found
    except Exception:
        replay(found)
        raise


def replay(findings: Iterable[Sequence[str | None]]) -> None:
    _active.add([(check, str(message)) for check, message in findings])


def _nested_checks(
    allowed: Iterable[str], say: Callable[[str], None] | None, held: list[Finding] | None
) -> Checks:
    names = (*_active.allowed, *allowed)
    return Checks(names, say, held) if say else replace(_active, allowed=names, held=held)


@contextmanager
def _using(checks: Checks) -> Iterator[Checks]:
    global _active
    outer, _active = _active, checks
    try:
        yield checks
    finally:
        _active = outer
