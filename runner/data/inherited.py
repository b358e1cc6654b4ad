"""What a reader takes over from trained weights: `init_from`'s encoding, or a head's labels."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from runner.common import findings
from runner.common.words import first_few
from runner.data.preprocessing import Preprocessing, StoredPreprocessing, target_of
from runner.data.targets import is_wrong_positive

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
_HEAD: ContextVar[Sequence[str]] = ContextVar("labels of a trained head", default=())
_MOST_LABELS_KEPT = 100
"""A head with more labels, such as ImageNet's, keeps only those that the data has."""


@contextmanager
def offering(encoding: Encoding | None, head: Sequence[str] = ()) -> Iterator[None]:
    """Readers that are called in the block inherit this encoding, or else the `head`'s labels."""
    old, labels = _OLD.set(encoding), _HEAD.set(() if encoding else head)
    try:
        yield
    finally:
        _OLD.reset(old)
        _HEAD.reset(labels)


def preprocessing(kind: type[_Kind]) -> _Kind | None:
    """The old run's preprocessing, if it is a `kind`. A reader keeps its scaling and ids."""
    old = _request_encoding()
    return old.as_instance_of(kind) if old else None


def labels(found: Sequence[str]) -> list[str]:
    """The old run's labels, then any new ones. If few are shared, just `found`."""
    if not are_related(old := old_labels(), found):
        return in_order_of_head(found) or list(found)
    known = set(old)
    if new := [label for label in found if label not in known]:
        findings.decide(f"Added to the labels of init_from: {first_few(map(repr, new))}.")
    return [*old, *new]


def head_labels() -> Sequence[str]:
    return _HEAD.get()


def in_order_of_head(found: Sequence[str]) -> list[str] | None:
    """The labels in the order of the model's trained head, or None if that is for others.

    They keep their spelling. If the head knows them all, its other labels stay too.
    """
    head = head_labels()
    if len(head) == 1 and len(found) == 2:  # One logit is high for the second class.
        return list(found if is_wrong_positive([*reversed(found)], 1) else reversed(found))
    if not are_most_known(places := places_among(head, found)):
        return None
    known = dict(zip(places, found, strict=True))
    keeps_all = None not in places and len(head) <= _MOST_LABELS_KEPT
    ordered = [known.get(at, label) for at, label in enumerate(head) if keeps_all or at in known]
    return list(dict.fromkeys([*ordered, *found]))


def places_among(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """Where each new label is among the old. Case and separators count only if they must."""
    keys = [[re.sub(r"(?<=.)[ _-]", " ", each.casefold()) for each in side] for side in (old, new)]
    before, after = keys if all(len(set(side)) == len(side) for side in keys) else (old, new)
    places = {key: place for place, key in enumerate(before)}
    return [places.get(key) for key in after]


def are_most_known(places: Sequence[int | None]) -> bool:
    """Whether two or more labels are known, and at least half. One, such as `O`, tells nothing."""
    return 2 * (len(places) - places.count(None)) >= max(len(places), 4)


def old_labels() -> list[str]:
    return (old.classes if (old := _request_encoding()) else None) or []


def are_related(old: Sequence[str], new: Sequence[str]) -> bool:
    return bool(old) and (set(old) <= set(new) or 2 * len(set(old) & set(new)) >= len(new))


def cache_key() -> str | None:
    """A digest of the old encoding, for the key of a reader that caches its results."""
    if (old := _request_encoding()) is None:
        return json.dumps(head_labels()) if head_labels() else None
    return hashlib.sha256(json.dumps([old.stored, old.classes]).encode()).hexdigest()


def _request_encoding() -> Encoding | None:
    if old := _OLD.get():
        old.was_asked_for = True
    return old
