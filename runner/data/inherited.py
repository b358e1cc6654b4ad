"""What a reader takes over from the run of `init_from`, whose weights expect its encoding."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from runner.common import findings
from runner.common.words import first_few
from runner.data.preprocessing import Preprocessing, StoredPreprocessing, target_of

_Kind = TypeVar("_Kind", bound=Preprocessing)


@dataclass
class Encoding:
    """The old run's preprocessing.json."""

    stored: StoredPreprocessing
    classes: list[str] | None
    was_asked_for: bool = False
    """Whether the reader has asked for the old encoding."""

    def as_instance_of(self, kind: type[_Kind]) -> _Kind | None:
        """The old preprocessing, if it is a `kind`. No other class is built: it could run code."""
        if self.stored.get("_target_") != target_of(kind):
            return None
        return kind.from_description(self.stored["settings"] or {})


_OLD: ContextVar[Encoding | None] = ContextVar("inherited encoding", default=None)


@contextmanager
def offering(encoding: Encoding | None) -> Iterator[None]:
    """Readers that are called in the block inherit this encoding."""
    token = _OLD.set(encoding)
    try:
        yield
    finally:
        _OLD.reset(token)


def preprocessing(kind: type[_Kind]) -> _Kind | None:
    """The old run's preprocessing, if it is a `kind`. A reader keeps its scaling and ids."""
    old = _request_encoding()
    return old.as_instance_of(kind) if old else None


def labels(found: Sequence[str]) -> list[str]:
    """The old run's labels, then any new ones. If few are shared, just `found`."""
    if not are_related(old := old_labels(), found):
        return list(found)
    known = set(old)
    if new := [label for label in found if label not in known]:
        findings.decide(f"Added to the labels of init_from: {first_few(map(repr, new))}.")
    return [*old, *new]


def old_labels() -> list[str]:
    return (old.classes if (old := _request_encoding()) else None) or []


def are_related(old: Sequence[str], new: Sequence[str]) -> bool:
    return bool(old) and (set(old) <= set(new) or 2 * len(set(old) & set(new)) >= len(new))


def cache_key() -> str | None:
    """A digest of the old encoding, for the key of a reader that caches its results."""
    if (old := _request_encoding()) is None:
        return None
    return hashlib.sha256(json.dumps([old.stored, old.classes]).encode()).hexdigest()


def _request_encoding() -> Encoding | None:
    if old := _OLD.get():
        old.was_asked_for = True
    return old
