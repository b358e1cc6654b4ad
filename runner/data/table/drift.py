"""Warns of columns in another file that are unlike those of the training rows."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from runner.common.words import counted
from runner.data.table.arrow import Strings
from runner.data.table.dates import format_date
from runner.data.table.encoders import MARGIN, CategoricalEncoder, Encoder, NumericEncoder
from runner.data.table.frame import Column
from runner.data.table.names import show, show_all

_SAMPLE = 5000
_ENOUGH_ROWS = 10
"""Fewer say nothing about a share or a median."""
_OTHER_UNIT = 8
"""A median this many times larger or smaller suggests another unit."""
_MOST_NOTES = 3


@dataclass
class Profile:
    """What a column was like in the training rows. What is not known is None."""

    blank: float | None = None
    """The share of rows without a value."""
    span: list[float] | None = None
    sizes: list[float] | None = None
    """The 5th, 50th and 95th percentiles of the magnitudes that aren't 0."""
    other: float | None = None
    """The share of rows whose category has no feature of its own."""
    na_words: dict[str, int] | None = None
    """How often the file has each value that pandas reads as a blank."""

    @classmethod
    def of(cls, encoder: Encoder, column: Column) -> Self:
        profile = cls(float(_blank(encoder, column).mean()))
        if isinstance(column, np.ndarray) and profile.blank != 1:
            profile.span = [float(np.nanmin(column)), float(np.nanmax(column))]
            if encoder.type == "numeric" and len(sizes := _sizes(column)) >= _ENOUGH_ROWS:
                profile.sizes = np.percentile(sizes, [5, 50, 95]).tolist()
        elif isinstance(encoder, CategoricalEncoder) and encoder.has_other:
            profile.other = float(encoder.is_other(column).mean())
        return profile

    @classmethod
    def implied_by(cls, encoder: Encoder) -> Self:
        """For a run that stored none."""
        if isinstance(encoder, NumericEncoder):
            reach = (2 if encoder.type == "date" else 5) * encoder.std
            span = [encoder.mean - reach, encoder.mean + reach]
            return cls(None if encoder.flag_missing else 0.0, span)
        if isinstance(encoder, CategoricalEncoder) and not encoder.has_other:
            return cls(None if "" in encoder.values else 0.0)
        return cls()


@dataclass
class Drift:
    """Compares one column with its profile, a chunk at a time."""

    name: str
    encoder: Encoder
    profile: Profile
    rows: int = 0
    blank: int = 0
    other: int = 0
    outside: int = 0
    far: int = 0
    """Outside the training range by more than its own width."""
    furthest: tuple[float, float] = (0.0, 0.0)
    """A distance from that range, and the value that has it."""
    sizes: list[np.ndarray] = field(default_factory=list)

    def add(self, column: Column) -> None:
        self.rows += len(column)
        self.blank += int(np.count_nonzero(_blank(self.encoder, column)))
        if self.profile.other is not None and isinstance(self.encoder, CategoricalEncoder):
            self.other += int(np.count_nonzero(self.encoder.is_other(column)))
        if self.profile.span is None or not isinstance(column, np.ndarray):
            return
        least, most = self.profile.span
        distance = np.fmax(np.fmax(least - column, column - most), 0)
        if outside := int(np.count_nonzero(distance > MARGIN * (most - least))):
            self.outside += outside
            self.far += int(np.count_nonzero(distance > most - least))
            self.furthest = max(self.furthest, (distance.max(), column[distance.argmax()]))
        if self.profile.sizes and sum(map(len, self.sizes)) < 20 * _SAMPLE:
            self.sizes.append(_sizes(column))

    def is_newly_blank(self) -> bool:
        before = self.profile.blank
        is_emptied = self.blank == self.rows >= _ENOUGH_ROWS
        if not before:
            return is_emptied if before is None else self.blank > 0
        return self._has_risen(self.blank, before) or (is_emptied and before**self.rows < 1e-4)

    def _has_risen(self, rows: int, before: float) -> bool:
        """By much, and by more than chance."""
        noise = 4 * np.sqrt(before * (1 - before) / self.rows)
        return self.rows >= _ENOUGH_ROWS and bool(rows / self.rows > before + 0.15 + noise)

    def change_of_values(self) -> str | None:
        if self.profile.other is not None and self._has_risen(self.other, self.profile.other):
            return (
                f"Column {show(self.name)} has rare or unseen values, which all count alike, in "
                f"{self.other / self.rows:.0%} of rows, against {self.profile.other:.0%} in "
                "training."
            )
        return self._change_of_unit() or self._change_of_range()

    def _change_of_unit(self) -> str | None:
        if not self.profile.sizes or sum(map(len, self.sizes)) < _ENOUGH_ROWS:
            return None
        (low, usual, high), now = self.profile.sizes, float(np.median(np.concatenate(self.sizes)))
        if min(low, usual / _OTHER_UNIT) <= now <= max(high, usual * _OTHER_UNIT):
            return None
        return (
            f"Column {show(self.name)} is far from its training range: a typical value is "
            f"{now:.4g}, against {usual:.4g}. Check that its unit is the same."
        )

    def _change_of_range(self) -> str | None:
        filled, is_date = self.rows - self.blank, self.encoder.type == "date"
        # Later dates are to be expected, and so is a rare outlier.
        is_shifted = not is_date and filled >= _ENOUGH_ROWS and self.outside > filled / 4
        if not (self.profile.span and (is_shifted or self.far > filled / 100)):
            return None
        shown = format_date if is_date else "{:.6g}".format
        least, most = map(shown, self.profile.span)
        is_held = isinstance(self.encoder, NumericEncoder) and self.encoder.limits
        return (
            f"Column {show(self.name)} is far outside its training range, {least} to {most}, in "
            f"{self.outside:,} of {counted(self.rows, 'row')}, "
            f"as far as {shown(self.furthest[1])}. "
            + ("They count as the edge of that range." if is_held else "The model may be far off.")
            + " Check that its unit is the same." * (not is_date)
        )


def drift_notes(columns: list[Drift]) -> list[str]:
    changes = {each.name: note for each in columns if (note := each.change_of_values())}
    notes = list(changes.values())[:_MOST_NOTES]
    if more := list(changes)[_MOST_NOTES:]:
        notes.append(f"Also unlike the training rows: {show_all(more)}.")
    if blank := sorted(filter(Drift.is_newly_blank, columns), key=lambda each: -each.blank):
        worst, more = blank[0], [each.name for each in blank[1:]]
        before = worst.profile.blank
        against = "" if before is None else f", against {f'{before:.1%}' if before else 'none'}"
        notes.append(
            f"Column {show(worst.name)} is blank in {worst.blank:,} of {counted(worst.rows, 'row')}"
            + (against and f"{against} in training")
            + (f". Also newly blank: {show_all(more)}." if more else ".")
        )
    return notes


def _blank(encoder: Encoder, column: Column) -> np.ndarray:
    if not isinstance(column, Strings):
        return np.isnan(column)
    return encoder.is_blank(column) if isinstance(encoder, CategoricalEncoder) else column.blank()


def _sizes(column: np.ndarray) -> np.ndarray:
    sizes = np.abs(column[:: 1 + len(column) // _SAMPLE])
    return sizes[sizes > 0]
