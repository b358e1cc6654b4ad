"""An encoder for each type of column. Fitted on training rows, it turns cells into features.

An encoder's fields are plain JSON values, and are all that is stored of it.
"""

import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.frames.arrow import Strings, from_strings, to_numpy
from runner.data.frames.frame import Column, Frame
from runner.data.frames.names import fold_value
from runner.data.frames.parsing import DAY, MISSING, format_date
from runner.domains.tables.reader.options import ColumnType, Options, Rules

_FLAG_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
FLAGS = {word: value for pair in _FLAG_PAIRS for value, word in enumerate(pair)}
"""The spellings of no and yes, as 0 and 1."""
_READ_AS_BLANK = ("na", "n/a", "#n/a", "<na>", "nan", "null")
_FOLDS, _MOST_MEANS = 10, 16


@dataclass
class Encoder(ABC):
    type: ClassVar[ColumnType]
    method: ClassVar[str]
    """How the features are made, in words for preprocessing.json."""

    name: str

    @classmethod
    @abstractmethod
    def fit(cls, name: str, column: Column, options: Options) -> Self: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def encode(self, column: Column, out: np.ndarray) -> None:
        """Write the features into `out`, which is (rows, width) and starts as zeros."""

    @abstractmethod
    def summary(self) -> str: ...

    @classmethod
    def read(cls, frame: Frame, name: str) -> Column:
        """The column in the form that `fit` and `encode` take."""
        return frame.strings(name)

    def values_of(self, frame: Frame, name: str) -> Column:
        """As `read`, for another file: applies the aliases and codes found in training."""
        return self.read(frame, name)

    @property
    def aliases(self) -> dict[str, str]:
        """Spellings that other files may use, each with the value that it stands for here."""
        return {}

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name} #{number}" for number in range(self.width)]

    def extended(self, fitted: Self) -> Self:
        """For `init_from`: this encoder with its old features, plus what `fitted` found."""
        return self


@dataclass
class NumericEncoder(Encoder):
    type: ClassVar[ColumnType] = "numeric"
    method = "(x - mean) / std, or 0 if missing; then, with flag_missing, 1 if missing"
    margin: ClassVar[float] = 0.1
    """How far a number may lie outside the training range, as a share of that range."""

    mean: float
    std: float
    flag_missing: bool
    limits: list[float] | None = None
    """The least and greatest value that is encoded. Other values are clipped to these."""
    codes: list[float] = field(default_factory=list, kw_only=True)
    """Numbers that stand for no value in this column."""

    @classmethod
    def read(cls, frame: Frame, name: str) -> Column:
        return frame.numbers(name)

    @classmethod
    def fit(cls, name: str, column: Column, options: Options) -> Self:
        assert isinstance(column, np.ndarray)
        present = column[~np.isnan(column)]
        least, most = (float(present.min()), float(present.max())) if len(present) else (0.0, 0.0)
        margin = cls.margin * (most - least)
        limits = [least - margin, most + margin] if options.clip else None
        return cls(name, *moments(present), len(present) < len(column), limits)

    @property
    def aliases(self) -> dict[str, str]:
        # The variance identifies a column of 0 and 1, even in a run that stored no limits.
        is_flag = np.isclose(self.std**2, self.mean * (1 - self.mean), rtol=1e-9, atol=0)
        return flag_aliases(["0", "1"]) if is_flag else {}

    def values_of(self, frame: Frame, name: str) -> Column:
        cells = frame.columns[name]
        if self.type == "numeric" and isinstance(cells, Strings) and self.aliases:
            frame.columns[name] = cells.mapped(lambda text: str(FLAGS.get(text.lower(), text)))
        values = np.asarray(self.read(frame, name))
        return np.where(np.isin(values, self.codes), np.nan, values) if self.codes else values

    def extended(self, fitted: Self) -> Self:
        both = self.limits and fitted.limits and [*self.limits, *fitted.limits]
        codes = sorted({*self.codes, *fitted.codes})
        return replace(self, limits=[min(both), max(both)] if both else None, codes=codes)

    def scaled(self, column: np.ndarray) -> np.ndarray:
        clipped = column if self.limits is None else column.clip(self.limits[0], self.limits[1])
        return (clipped - self.mean) / self.std

    @property
    def width(self) -> int:
        return 1 + self.flag_missing

    def encode(self, column: Column, out: np.ndarray) -> None:
        assert isinstance(column, np.ndarray)
        absent = np.isnan(column)
        scaled = self.scaled(column)
        scaled[absent] = 0
        with np.errstate(over="ignore"):  # The resulting NaN is reported later.
            out[:, 0] = scaled
        if self.flag_missing:
            out[:, 1] = absent

    def summary(self) -> str:
        return f"mean {self.mean:.4g}, std {self.std:.3g}"


@dataclass
class DateEncoder(NumericEncoder):
    type = "date"
    method = (
        "t, the seconds since 1970 in UTC, as a numeric column; "
        "then sin and cos of 2 pi t / period for each period, or 0 if missing"
    )
    margin = 0.0

    periods: tuple[float, ...] = ()

    @classmethod
    def read(cls, frame: Frame, name: str) -> Column:
        return frame.dates(name)

    @classmethod
    def fit(cls, name: str, column: Column, options: Options) -> Self:
        assert isinstance(column, np.ndarray)
        encoder = super().fit(name, column, options)
        has_clock = bool((column % DAY > 0).any())
        encoder.periods = (365.2425 * DAY, 7 * DAY, DAY)[: 2 + has_clock]
        if encoder.limits:  # Keep only the cycles that the training rows nearly cover.
            span = encoder.limits[1] - encoder.limits[0]
            encoder.periods = tuple(period for period in encoder.periods if span >= 0.8 * period)
        return encoder

    @property
    def width(self) -> int:
        return super().width + 2 * len(self.periods)

    def encode(self, column: Column, out: np.ndarray) -> None:
        assert isinstance(column, np.ndarray)
        super().encode(column, out)
        for number, period in enumerate(self.periods):
            place = super().width + 2 * number
            turns = column / period
            angle = 2 * np.pi * (turns - np.floor(turns))
            out[:, place] = np.sin(angle)
            out[:, place + 1] = np.cos(angle)
        out[np.isnan(column), super().width :] = 0

    def summary(self) -> str:
        return f"around {format_date(self.mean)}"


@dataclass
class CategoricalEncoder(Encoder):
    type = "categorical"
    method = (
        "one-hot over values, after trimming, NFKC, case folding, and cutting off final points and "
        "the '.0' of whole numbers, with '' for missing; any other value sets one more feature if "
        "has_other, and none if not; then, for a value in rare, its entry in each list of means, "
        "and for any other, zeros"
    )

    values: list[str]
    has_other: bool
    respellings: dict[str, str] = field(default_factory=dict)
    """Maps a value as pandas or a spreadsheet would rewrite it to the original."""
    rare: list[str] = field(default_factory=list, repr=False)
    """The training rows' other values. A feature for each would make a table too wide."""
    means: list[list[float]] = field(default_factory=list, repr=False)
    """For each target or class, its mean in the rows of each of `rare`, standardised."""
    written: list[str] = field(default_factory=list, repr=False)
    """The file's spellings that aren't ASCII. An exported model can't fold those of `rare`."""

    @classmethod
    def read(cls, frame: Frame, name: str) -> Column:
        return frame.strings(name).mapped(fold_value)

    @classmethod
    def fit(cls, name: str, column: Column, options: Options) -> Self:
        assert isinstance(column, Strings)
        column = column.compact()
        ranked = sorted(zip((-column.counts()).tolist(), column.values.to_pylist(), strict=True))
        kept = sorted(value for _, value in ranked[: options.max_categories])
        seen = [value for _, value in ranked]
        rare = sorted(seen[options.max_categories :]) if options.rules.keeps_rare_categories else []
        found = _respellings(kept + rare, seen, options.rules)
        return cls(name, kept, len(kept) < len(ranked), found, rare)

    def extended(self, fitted: Self) -> Self:
        common = [value for value in fitted.values if value not in self._place_of]
        rare = [value for value in fitted.rare if value not in self._place_of]
        if self.rare:
            return replace(self, rare=[*self.rare, *common, *rare])
        return replace(self, values=[*self.values, *common], has_other=self.has_other or bool(rare))

    @property
    def feature_names(self) -> list[str]:
        means = [f"~{self.name} mean #{number}" for number in range(len(self.means))]
        other = [f"{self.name} is other"] if self.has_other else []
        return [*(f"{self.name}={value}" for value in self.values), *other, *means]

    def fit_means(self, column: Strings, targets: np.ndarray) -> np.ndarray:
        """Set `means` from the training rows, and return those rows' mean-target features.

        A row's features come from the other folds, or they would give its target away.
        """
        places, count = self._places(column) - len(self.values) - 1, len(self.rare)
        rows = np.flatnonzero(places >= 0)
        places, scores = places[rows], _target_scores(targets, rows)
        cells = places * _FOLDS + np.random.default_rng(0).permutation(len(rows)) % _FOLDS
        sizes = np.bincount(cells, minlength=count * _FOLDS).reshape(count, _FOLDS)
        features = np.zeros((len(column), scores.shape[1]), np.float32)
        # A value that occurred only in the run of `init_from` keeps its means.
        means = np.zeros((scores.shape[1], count))
        for row, old in zip(means, self.means, strict=False):
            row[: len(old)] = old
        for score, feature, mean in zip(scores.T, features.T, means, strict=True):
            sums = np.bincount(cells, score, count * _FOLDS).reshape(count, _FOLDS)
            size, total = sizes.sum(1), sums.sum(1)
            weight = size + _prior_rows(score, size, total)
            np.divide(total, weight, out=mean, where=size > 0)
            feature[rows] = ((total[:, None] - sums) / (weight[:, None] - sizes)).ravel()[cells]
        self.means = means.round(4).tolist()
        return features

    @property
    def width(self) -> int:
        return len(self.values) + self.has_other + len(self.means)

    def _places(self, column: Strings) -> np.ndarray:
        """Each row's index into the list `[*values, <unseen>, *rare]`."""
        # For a few values a dict is faster, since Arrow hashes all known values at each call.
        if len(column.values) <= max(16, len(self.rare) // 4):
            places = [self._place_of.get(v, len(self.values)) for v in column.values.to_pylist()]
            return np.array(places, int)[column.codes]
        known, place_of_known = self._known
        few = len(column.values) < len(column)
        found = pc.index_in(column.values if few else column.to_arrow(), value_set=known)
        places = place_of_known[np.fmin(to_numpy(found.cast(pa.float64())), len(known)).astype(int)]
        return places[column.codes] if few else places

    @property
    def aliases(self) -> dict[str, str]:
        return ({} if self.has_other else flag_aliases(self.values)) | self.respellings

    @cached_property
    def _known(self) -> tuple[pa.Array, np.ndarray]:
        """`_place_of` as keys and places. A last place is for unseen values."""
        places = np.array([*self._place_of.values(), len(self.values)])
        return from_strings(list(self._place_of)), places

    @cached_property
    def _place_of(self) -> dict[str, int]:
        places = {value: place for place, value in enumerate(self.values)}
        places |= {value: place for place, value in enumerate(self.rare, len(self.values) + 1)}
        return {alias: places[value] for alias, value in self.aliases.items()} | places

    @cached_property
    def _means(self) -> np.ndarray:
        return np.array(self.means, np.float32).T

    def encode(self, column: Column, out: np.ndarray) -> None:
        assert isinstance(column, Strings)
        places, own = self._places(column), len(self.values)
        rows = np.flatnonzero(places < own) if not self.has_other else np.arange(len(places))
        out[rows, np.minimum(places[rows], own)] = 1
        if self.means:
            rows = np.flatnonzero(places > own)
            out[rows, own + 1 :] = self._means[places[rows] - own - 1]

    def is_blank(self, column: Strings) -> np.ndarray:
        """Which rows have no value, or the word that stands for none here."""
        if "" not in self.respellings:
            return column.blank()
        return self._places(column) == self._place_of[""]

    def unseen(self, column: Strings) -> np.ndarray:
        """Which rows have a value that no feature tells from others."""
        return (self._places(column) == len(self.values)) & ~column.blank()

    def summary(self) -> str:
        if self.rare:
            return f"{len(self.values)} commonest + {len(self.rare):,}"
        if self.has_other:
            return f"{len(self.values)} commonest + other"
        return ", ".join(filter(None, self.values[:12]))


@dataclass
class TextEncoder(Encoder):
    type = "text"
    method = (
        "words are lower-cased runs of letters, marks and digits, or single symbols and CJK "
        "characters; count them by crc32(UTF-8) % buckets; log(1 + count), scaled to unit length"
    )

    buckets: int = 0
    """0 for a column that a plug-in's reader encodes itself."""

    @classmethod
    def fit(cls, name: str, column: Column, options: Options) -> Self:
        assert isinstance(column, Strings)
        if options.text_features:
            return cls(name, options.text_features)
        words, _ = split_words(column.sample(5000).to_arrow())
        # Room for the vocabulary, as long as the column's features stay near 256 MB.
        wanted = min(4 * len(words.values), 2**26 // len(column))
        return cls(name, 2 ** int(np.log2(np.clip(wanted, 64, 2048))))

    @property
    def width(self) -> int:
        return self.buckets

    def encode(self, column: Column, out: np.ndarray) -> None:
        assert isinstance(column, Strings)
        words, rows = split_words(column.to_arrow())
        spellings = words.values.cast(pa.large_binary()).to_pylist()
        buckets = np.fromiter(map(zlib.crc32, spellings), np.int64) % self.buckets
        cells, counts = np.unique(rows * self.buckets + buckets[words.codes], return_counts=True)
        rows, places = np.divmod(cells, self.buckets)
        weights = np.log1p(counts)
        out[rows, places] = weights / np.sqrt(np.bincount(rows, weights**2))[rows]

    def summary(self) -> str:
        return "hashed bag of words" if self.buckets else "the model's tokens"


_ALL = (NumericEncoder, CategoricalEncoder, DateEncoder, TextEncoder)
ENCODERS: dict[ColumnType, type[Encoder]] = {encoder.type: encoder for encoder in _ALL}


def flag_aliases(values: Collection[str]) -> dict[str, str]:
    """If the folded values are a yes and a no, maps the other spellings of those to them."""
    known = set(values) - MISSING
    if known <= {"n", "y", "f", "t"} and len(known) == 1:  # A lone letter may mean anything.
        return {}
    pair = next((pair for pair in _FLAG_PAIRS if known <= set(pair)), None)
    if pair is None:
        return {}
    return {word: pair[v] for word, v in FLAGS.items() if word not in pair and pair[v] in known}


def moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation, which is 1 where there is nothing to scale."""
    if not len(values) or values.min() == values.max():
        return (float(values[0]) if len(values) else 0.0), 1.0
    return float(values.mean()), float(values.std()) or 1.0


def split_words(texts: pa.Array) -> tuple[Strings, np.ndarray]:
    """Every word of the texts, and the row that each is from."""
    texts = pc.utf8_lower(texts)
    between = r"[^a-z0-9 ]+"  # Unicode's classes take milliseconds to compile, at each call.
    if pc.string_is_ascii(texts).false_count:
        between = r"[^\pL\pM\pN\p{So} ]+"
        one_word_each = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{So}]"
        texts = pc.replace_substring_regex(texts, one_word_each, r" \0 ")
    lists = pc.ascii_split_whitespace(pc.replace_substring_regex(texts, between, " "))
    encoded = lists.flatten().dictionary_encode()
    words = Strings(encoded.dictionary, to_numpy(encoded.indices))
    real = ~words.blank()
    return words[real], to_numpy(pc.list_parent_indices(lists)).astype(np.int64)[real]


def _respellings(kept: list[str], seen: list[str], rules: Rules) -> dict[str, str]:
    """`20` for `020`, `1.5` for `1.50` and a blank for `NA`, unless that could be two values."""
    if not rules.accepts_respellings:
        return {}

    def respelled(value: str) -> str:
        if value in _READ_AS_BLANK:
            return ""
        if rules.accepts_shortened_decimals and re.fullmatch(r"-?\d+\.\d+", value):
            return value.rstrip("0")
        return (value.lstrip("0") or "0") if value.isdecimal() else value

    changed = {respelled(value): value for value in kept if respelled(value) != value}
    uses = Counter(map(respelled, seen if changed else ()))
    return {new: value for new, value in changed.items() if uses[new] == 1}


def _target_scores(targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows' targets, as at most `_MOST_MEANS` standardised columns."""
    mixing = np.random.default_rng(0)  # Many classes or labels are projected on random axes.
    if targets.ndim == 1:
        count = int(targets.max()) + 1
        if count > _MOST_MEANS:
            axes = mixing.normal(size=(count, _MOST_MEANS))
        else:
            axes = np.eye(count)[:, int(count == 2) :]
        scores = axes[targets[rows]]
    elif (count := targets.shape[1]) > _MOST_MEANS:
        scores = targets[rows] @ mixing.normal(size=(count, _MOST_MEANS))
    else:
        scores = targets[rows]
    scales = zip(scores.T, map(moments, scores.T), strict=True)
    return np.stack([(column - mean) / std for column, (mean, std) in scales], 1)


def _prior_rows(scores: np.ndarray, sizes: np.ndarray, totals: np.ndarray) -> float:
    """The smoothing of the means, in rows: the variance within categories over that between them.

    A column that says nothing about the target therefore gives means near 0.
    """
    rows, values = len(scores), np.count_nonzero(sizes)
    if rows == values:
        return float(rows)
    within = (scores @ scores - (totals**2 / sizes.clip(1)).sum()) / (rows - values)
    return float(np.clip(within / max(1 - within, 1e-3), 0.01, None))
