"""labels.json: what `runner tag` and `runner note` changed. Training never writes it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runner.common.files.json_files import read_json, write_json
from runner.common.files.locks import taking_turns
from runner.errors import StoreError, UserError
from runner.store.bucket import publishing

LABELS_FILE = "labels.json"
_LONGEST_TAG, _LONGEST_NOTE = 100, 10_000


@dataclass
class Labels:
    """Changes to the config's `run.tags` and `run.note`."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    note: str | None = None
    instead_of: str = ""
    """The config's note that `note` replaced. A note that a later resume sets wins."""

    def tags_given(self, configured: Iterable[str]) -> list[str]:
        return [tag for tag in dict.fromkeys([*configured, *self.added]) if tag not in self.removed]

    def note_given(self, configured: str) -> str:
        is_replaced = configured in ("", self.instead_of)
        return self.note if self.note is not None and is_replaced else configured

    def add(self, tag: str) -> None:
        self.added = list(dict.fromkeys([*self.added, tag]))
        self.removed = [each for each in self.removed if each != tag]

    def remove(self, tag: str) -> None:
        self.added = [each for each in self.added if each != tag]
        self.removed = list(dict.fromkeys([*self.removed, tag]))


def check_tag(tag: str) -> None:
    """A tag must be one that `runner ls tag=...` can ask for."""
    if not (0 < len(tag) <= _LONGEST_TAG and tag.isprintable() and tag == tag.strip()):
        raise UserError(
            f"A tag is 1 to {_LONGEST_TAG} printable characters, with no space at either end. "
            "For more, use `runner note`."
        )
    if "," in tag:
        raise UserError("A tag has no comma. Give one tag at a time.")


def check_note(note: str) -> None:
    if len(note) > _LONGEST_NOTE:
        raise UserError(f"The note has {len(note):,} characters; the limit is {_LONGEST_NOTE:,}.")


def read_labels(folder: Path) -> Labels:
    path = f"{folder}/{LABELS_FILE}"
    if not os.access(path, os.F_OK):
        return Labels()
    match read_json(path):
        case {
            "added": list(added),
            "removed": list(removed),
            "note": str() | None as note,
            "instead_of": str(instead_of),
        }:
            return Labels(list(map(str, added)), list(map(str, removed)), note, instead_of)
    raise StoreError(f"{path} is damaged: it is not the JSON that runner wrote.")


@contextmanager
def changing_labels(folder: Path) -> Iterator[Labels]:
    """Yield the labels and then save them, under a lock, so that no concurrent change is lost."""
    with taking_turns(folder), publishing(folder / LABELS_FILE):
        try:
            labels = read_labels(folder)
        except StoreError as error:
            raise StoreError(f"{error} Mend it, or delete it to start afresh.") from None
        yield labels
        write_json(folder / LABELS_FILE, asdict(labels))
