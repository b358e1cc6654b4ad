"""Compares the columns of another file with those of the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow.compute as pc

from runner.common import findings
from runner.common.words import counted
from runner.data.frames.arrow import Strings, from_strings, to_numpy
from runner.data.frames.frame import Column
from runner.data.frames.names import show, show_all
from runner.data.frames.parsing import format_date
from runner.data.frames.sources.base import Source
from runner.domains.tables.reader.encoders import CategoricalEncoder, Encoder, NumericEncoder
from runner.errors import DataError

_NA_WORDS = ("None", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan")
"""The values that pandas reads as blanks. Letter case matters: it keeps `none`."""
_SAMPLE = 5000
_ENOUGH_ROWS = 10
"""Fewer rows say nothing about a share or a median."""
_OTHER_UNIT = 8
"""A median this many times larger or smaller suggests another unit."""
_OTHER_SCALE = 1.5
"""Values outside the training range suggest another unit if median and spread change this much."""
_MOST_NOTES = 3


@dataclass
class Profile:
    """Statistics of a column's training rows. Unknown ones are None."""

    blank: float | None = None
    """The share of rows without a value."""
    span: list[float] | None = None
    sizes: list[float] | None = None
    """The 5th, 50th and 95th percentiles of the magnitudes that aren't 0."""
    other: float | None = None
    """The share of new rows that can be expected to have a value that no feature tells apart."""
    na_words: dict[str, int] | None = None
    """How often the file has each value that pandas reads as a blank."""

    @classmethod
    def of(cls, encoder: Encoder, column: Column) -> Self:
        profile = cls(float(_blank(encoder, column).mean()))
        if isinstance(column, np.ndarray) and profile.blank != 1:
            profile.span = [float(np.nanmin(column)), float(np.nanmax(column))]
            if encoder.type == "numeric" and len(sizes := _magnitudes(column)) >= _ENOUGH_ROWS:
                profile.sizes = np.percentile(sizes, [5, 50, 95]).tolist()
        elif isinstance(encoder, CategoricalEncoder) and isinstance(column, Strings):
            # Good and Turing: a new value is as likely as one that occurred just once.
            is_lone = column.counts()[column.codes] == 1
            profile.other = float((encoder.unseen(column) | is_lone).mean())
        return profile

    @classmethod
    def implied_by(cls, encoder: Encoder) -> Self:
        """An estimate, for an older run that stored no profile."""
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
    unseen: int = 0
    examples: set[str] = field(default_factory=set)
    """A few of the unseen values."""
    outside: int = 0
    far: int = 0
    """The rows that are outside the training range by more than its width."""
    furthest: tuple[float, float] = (0.0, 0.0)
    """The largest distance from the training range, and the value that has it."""
    sizes: list[np.ndarray] = field(default_factory=list)

    def add(self, column: Column, cells: Column | None = None) -> None:
        """Count a chunk of the column. `cells` are the same rows as the file spells them."""
        self.rows += len(column)
        self.blank += int(np.count_nonzero(_blank(self.encoder, column)))
        if isinstance(self.encoder, CategoricalEncoder) and isinstance(column, Strings):
            new = (cells if isinstance(cells, Strings) else column)[self.encoder.unseen(column)]
            self.unseen += len(new)
            if len(new) and len(self.examples) < _MOST_NOTES:
                self.examples.update(new.compact().values[:_MOST_NOTES].to_pylist())
        if self.profile.span is None or not isinstance(column, np.ndarray):
            return
        least, most = self.profile.span
        distance = np.fmax(np.fmax(least - column, column - most), 0)
        if outside := int(np.count_nonzero(distance > NumericEncoder.margin * (most - least))):
            self.outside += outside
            self.far += int(np.count_nonzero(distance > most - least))
            self.furthest = max(self.furthest, (distance.max(), column[distance.argmax()]))
        if self.profile.sizes and sum(map(len, self.sizes)) < 20 * _SAMPLE:
            self.sizes.append(_magnitudes(column))

    def is_newly_blank(self) -> bool:
        before = self.profile.blank
        is_emptied = self.blank == self.rows >= _ENOUGH_ROWS
        if not before:
            return is_emptied if before is None else self.blank > 0
        return self._has_risen(self.blank, before) or (is_emptied and before**self.rows < 1e-4)

    def _has_risen(self, rows: int, before: float) -> bool:
        """Whether the share of these rows is well above `before`, and not by chance."""
        noise = 4 * np.sqrt(before * (1 - before) / self.rows)
        return self.rows >= _ENOUGH_ROWS and bool(rows / self.rows > before + 0.15 + noise)

    def failure(self) -> tuple[str, str] | None:
        """The failed check, if the model can make nothing of the column."""
        name, profile, filled = show(self.name), self.profile, self.rows - self.blank
        was_filled = profile.blank is not None and profile.blank < 0.5
        if was_filled and not filled and self.rows >= _ENOUGH_ROWS and self.is_newly_blank():
            return "blank_column", (
                f"Column {name} is blank in all {self.rows:,} rows, unlike in training. Fill it "
                "in, or train without it."
            )
        enough = _ENOUGH_ROWS // min(2, len(self.examples) or 1)
        if self.unseen >= max(enough, 0.95 * filled) and self._expected_unseen() < 0.25:
            assert isinstance(self.encoder, CategoricalEncoder)
            return "unseen_column", (
                f"Column {name} has values that training never saw in {self.unseen:,} of "
                f"{self.rows:,} rows: {show_all(sorted(self.examples), 3)}, against "
                f"{show_all(self.encoder.values, 3)}. Spell them as in training, or train "
                "without it. If they really are new, the model can tell nothing from them."
            )
        if self._has_other_unit():
            return "other_unit", f"{self._change_of_size()} Convert it to the unit of training."
        return None

    def _expected_unseen(self) -> float:
        has_other = isinstance(self.encoder, CategoricalEncoder) and self.encoder.has_other
        return float(has_other) if self.profile.other is None else self.profile.other

    def _has_other_unit(self) -> bool:
        """Whether the values seem to be in another unit, which unlike drift scales the spread."""
        if not (self.profile.sizes and self.profile.span and sum(map(len, self.sizes)) >= 3):
            return False
        sizes, (low, usual, high) = np.concatenate(self.sizes), self.profile.sizes
        first, now, last = np.percentile(sizes, [5, 50, 95])
        ratio, outside = now / usual, self.outside / (self.rows - self.blank)
        if len(sizes) < _ENOUGH_ROWS:
            return bool(self.far == len(sizes) and ratio >= _OTHER_UNIT)
        # A file of only the largest or smallest cases would stay among the training values.
        if ratio >= _OTHER_UNIT and now > high and outside >= 0.05:
            return True
        if ratio <= 1 / _OTHER_UNIT and np.percentile(sizes, 90) < low:
            return True
        is_clipped = isinstance(self.encoder, NumericEncoder) and self.encoder.limits
        if not is_clipped or outside < 0.5 or len(sizes) < 3 * _ENOUGH_ROWS or high == low:
            return False
        spread, (least, most) = (last - first) / (high - low), self.profile.span
        is_running_total = abs(sizes.min() - most) <= NumericEncoder.margin * (most - least)
        if 0.8 < spread / ratio < 1.25:
            return bool(max(ratio, 1 / ratio) >= _OTHER_SCALE)
        return bool(min(ratio, spread) >= _OTHER_SCALE and not is_running_total)

    def advice(self) -> str | None:
        has_many = isinstance(self.encoder, CategoricalEncoder) and self.encoder.has_other
        if self.unseen and (not has_many or self._has_risen(self.unseen, self._expected_unseen())):
            return (
                f"Column {show(self.name)} has values that were not seen in training, such as "
                f"{show(min(self.examples))}, in {self.unseen:,} of {counted(self.rows, 'row')}. "
                "They count as none of the known categories."
            )
        if self.profile.sizes and sum(map(len, self.sizes)) >= _ENOUGH_ROWS:
            (low, usual, high), now = self.profile.sizes, np.median(np.concatenate(self.sizes))
            if not min(low, usual / _OTHER_UNIT) <= now <= max(high, usual * _OTHER_UNIT):
                return self._change_of_size()
        return self._change_of_range()

    def _change_of_size(self) -> str:
        assert self.profile.sizes
        sizes = f"{np.median(np.concatenate(self.sizes)):.4g}, against {self.profile.sizes[1]:.4g}"
        return f"Column {show(self.name)} has a typical value of {sizes} in training."

    def _change_of_range(self) -> str | None:
        filled, is_date = self.rows - self.blank, self.encoder.type == "date"
        # Later dates are to be expected, and so is a rare outlier.
        is_shifted = not is_date and filled >= _ENOUGH_ROWS and self.outside > filled / 4
        if not (self.profile.span and (is_shifted or self.far > filled / 100)):
            return None
        shown = format_date if is_date else "{:.6g}".format
        least, most = map(shown, self.profile.span)
        effect = "The model may be far off."
        if isinstance(self.encoder, NumericEncoder) and self.encoder.limits:
            effect = "They count as the edge of that range."
        return (
            f"Column {show(self.name)} is far outside its training range, {least} to {most}, in "
            f"{self.outside:,} of {counted(self.rows, 'row')}, "
            f"as far as {shown(self.furthest[1])}. {effect}"
        )


def report_drift(
    source: Source, columns: list[Drift], others: Sequence[tuple[str, str]] = ()
) -> None:
    """Report the columns' drift, in one message with `others`, the file's other failures."""
    failed = {each.name: found for each in columns if (found := each.failure())}
    failures = [*others, *failed.values()]
    source.notes += _advice([each for each in columns if each.name not in failed])
    findings.replay((check, source.with_file_name(message)) for check, message in failures)


def count_na_words(column: Strings) -> dict[str, int] | None:
    """How many rows have each of `_NA_WORDS`, and under "" are blank. None if no word occurs."""
    is_lost = to_numpy(pc.is_in(column.values, value_set=from_strings([*_NA_WORDS, ""])))
    lost = column[is_lost[column.codes]].compact()
    counts = dict(zip(lost.values.to_pylist(), lost.counts().tolist(), strict=True))
    return counts if any(counts) else None


@dataclass
class NaWords:
    """Restores values such as `NA` that a column had in training, if pandas has blanked them."""

    name: str
    counts: dict[str, int]
    """What `count_na_words` found in the training file."""
    has_nan: bool
    """Whether the blanks are pandas' NaN, which may stand for any key of `counts`."""
    blanks: int = 0
    is_intact: bool = False
    """Whether one of the words has occurred, which shows that pandas left them alone."""

    @property
    def word(self) -> str:
        """The commonest of the words in training."""
        return max(filter(None, self.counts), key=self.counts.__getitem__)

    @property
    def likely_value(self) -> str:
        """What a blank most likely was."""
        is_word = self.has_nan and self.counts[self.word] > self.counts.get("", 0)
        return self.word if is_word else ""

    def restored(self, column: Strings) -> Strings:
        self.is_intact = self.is_intact or count_na_words(column) is not None
        self.blanks += (blanks := int(np.count_nonzero(column.blank())))
        if self.is_intact or not (blanks and self.likely_value):
            return column
        return column.mapped(lambda text: text or self.likely_value)

    def failure(self) -> tuple[str, str] | None:
        """The failed check, if blanks may have been restored to the wrong value."""
        share = self.counts.get(self.likely_value, 0) / sum(self.counts.values())
        is_unlikely = self.blanks >= _ENOUGH_ROWS and share**self.blanks < 0.01
        is_uncertain = share**self.blanks < 0.95 if self.has_nan else is_unlikely
        if self.is_intact or not is_uncertain:
            return None
        problem = (
            f"Column {show(self.name)} has {counted(self.blanks, 'blank')} and no "
            f"{show(self.word)}, which was a value in training, and which pandas reads as a blank. "
            "Give pandas keep_default_na=False"
        )
        if self.has_nan:  # A guess would be wrong for some rows, and the caller knows.
            raise DataError(f"{problem}, or use fillna with the value that is meant.")
        return "pandas_blanks", f"{problem} when the file is made."


def _advice(columns: list[Drift]) -> list[str]:
    changes = {each.name: note for each in columns if (note := each.advice())}
    notes = list(changes.values())[:_MOST_NOTES]
    if more := list(changes)[_MOST_NOTES:]:
        notes.append(f"Also unlike the training rows: {show_all(more)}.")
    if blank := sorted(filter(Drift.is_newly_blank, columns), key=lambda each: -each.blank):
        worst, more = blank[0], [each.name for each in blank[1:]]
        rows = f"{worst.blank:,} of {counted(worst.rows, 'row')}"
        if (before := worst.profile.blank) is not None:
            rows += f", against {f'{before:.1%}' if before else 'none'} in training"
        also = f" Also newly blank: {show_all(more)}." if more else ""
        notes.append(f"Column {show(worst.name)} is blank in {rows}.{also}")
    return notes


def _blank(encoder: Encoder, column: Column) -> np.ndarray:
    if not isinstance(column, Strings):
        return np.isnan(column)
    return encoder.is_blank(column) if isinstance(encoder, CategoricalEncoder) else column.blank()


def _magnitudes(column: np.ndarray) -> np.ndarray:
    sizes = np.abs(column[:: 1 + len(column) // _SAMPLE])
    return sizes[sizes > 0]
