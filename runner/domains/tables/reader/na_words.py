"""Values such as `None` and `NA`, which pandas turns into blanks when it reads a file."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from runner.common.words import counted
from runner.data.frames.arrow import Strings, from_strings, to_numpy
from runner.data.frames.names import show
from runner.errors import DataError

_WORDS = ("None", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan")
"""Letter case matters to pandas: it keeps `none`."""
_UNLIKELY, _ENOUGH_BLANKS = 0.01, 10


def count_na_words(column: Strings) -> dict[str, int] | None:
    """The rows that have each such word, and under "" the blank ones. None without any word."""
    is_lost = to_numpy(pc.is_in(column.values, value_set=from_strings([*_WORDS, ""])))
    lost = column[is_lost[column.codes]].compact()
    counts = dict(zip(lost.values.to_pylist(), lost.counts().tolist(), strict=True))
    return counts if any(counts) else None


@dataclass
class NaWords:
    """Follows a column that had such words in training through another table, a chunk at a time.

    Args:
        name: The column.
        counts: What `count_na_words` found in the training file.
        has_nan: Whether its blanks are pandas' NaN, which may be any of `counts`. A file's are not.
    """

    name: str
    counts: dict[str, int]
    has_nan: bool
    blanks: int = 0
    is_intact: bool = False
    """Whether one of the words has occurred, which shows that pandas has not taken them."""

    @property
    def word(self) -> str:
        return max(filter(None, self.counts), key=self.counts.__getitem__)

    @property
    def reading(self) -> str:
        """What a blank most likely was."""
        is_word = self.has_nan and self.counts[self.word] > self.counts.get("", 0)
        return self.word if is_word else ""

    def restored(self, column: Strings) -> Strings:
        self.is_intact = self.is_intact or count_na_words(column) is not None
        self.blanks += (blanks := int(np.count_nonzero(column.blank())))
        if self.is_intact or not (blanks and self.reading):
            return column
        return column.mapped(from_strings([v or self.reading for v in column.values.to_pylist()]))

    def doubt(self) -> tuple[str, str] | None:
        """The failed check, if some blanks may have been read otherwise than the file's cells."""
        share = self.counts.get(self.reading, 0) / sum(self.counts.values())
        if self.has_nan:
            is_doubtful = share**self.blanks < 0.95
        else:
            is_doubtful = self.blanks >= _ENOUGH_BLANKS and share**self.blanks < _UNLIKELY
        if self.is_intact or not is_doubtful:
            return None
        problem = (
            f"Column {show(self.name)} has {counted(self.blanks, 'blank')} and no "
            f"{show(self.word)}, which was a value in training, and which pandas reads as a blank. "
            "Give pandas keep_default_na=False"
        )
        if self.has_nan:  # Any guess would be wrong for some rows, and the caller can tell.
            raise DataError(f"{problem}, or use fillna with the value that is meant.")
        return "pandas_blanks", f"{problem} when the file is made."
