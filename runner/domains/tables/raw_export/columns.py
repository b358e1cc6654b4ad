"""Each encoder of a table as ONNX operators, for every spelling that the table reader takes."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, reduce

import numpy as np

from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import PADDING
from runner.data.frames.names import fold_value, show
from runner.data.frames.parsing import DAY, MISSING, MONTHS, missing_codes
from runner.domains.tables.raw_export.graph import DOUBLE, FLOAT, ML_OPSET, Value, any_of
from runner.domains.tables.reader.encoders import (
    CategoricalEncoder,
    DateEncoder,
    Encoder,
    NumericEncoder,
)

_CLOCK = (
    r"(?:(?:t|,? +(?:at )?)(?:[01]?\d|2[0-4]):[0-5]\d(?::\d\d(?:[.,]\d+)?)?\s?(?:[ap]m)?"
    r" ?(?:z|utc|gmt)? ?(?:[-+]\d\d:?(?:\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_FIELDS = {
    "century": {n: f"{n:02}" for n in range(1, 100)},
    "year": {n: f"{n:02}" for n in range(100)},
    "month": {n: f"0?{n}" if n < 10 else str(n) for n in range(1, 13)},
    "name": {n: any_of(word for word in MONTHS if MONTHS[word] == n) for n in range(1, 13)},
    "day": {n: f"0?{n}" if n < 10 else str(n) for n in range(1, 32)},
}
_ANY = {name: any_of(spellings.values()) for name, spellings in _FIELDS.items()}
_ANY |= {"century": r"(?:0[1-9]|[1-9]\d)", "year": r"\d\d"}
_SERIAL_OF_1970, _DAYS_BEFORE_1970 = 25_569, 719_468
_UNKNOWN_LETTERS = r"(?s).*[\x{1D400}-\x{1D7FF}\x{1EE00}-\x{1EEFF}\x{1F100}-\x{1F1AD}].*"
"""Mathematical and boxed letters. Listing them would make each pattern three times as large."""
_LEFT_OUT = (range(0x1D400, 0x1D800), range(0x1EE00, 0x1EF00), range(0x1F100, 0x1F1AE))
_LATEST = 2.5e11
"""The latest date to check, in seconds since 1970: near the year 9999."""
_WHOLE = r"-?\d+"
_LONGEST_EXPANSION = 18
INPUT_TYPES = {"numeric": "float64", "categorical": "string", "date": "string"}
"""The types of column that can be expressed, each with the type of its input."""
_LONGEST_PATTERN = 2_000
"""RE2 runs out of memory for a longer pattern, and then logs a line for each cell."""
_NO_STRING = ("nan", "None", "<NA>")
"""What onnxruntime makes of a missing value in an array of strings."""


def features_of(encoder: Encoder, cells: Value, dialect: Dialect) -> list[Value]:
    """The encoder's features, as float tensors of (batch, some) to be concatenated."""
    if isinstance(encoder, CategoricalEncoder):
        cells = _blanked(cells, dialect.missing)
        return [_one_hot(encoder, cells), *([_means(encoder, cells)] if encoder.means else [])]
    assert isinstance(encoder, NumericEncoder)
    a_cell = f"A cell of {show(encoder.name)}"
    if isinstance(encoder, DateEncoder):
        problem = f"{a_cell} is no date that this file can read"
        numbers = _seconds_of(_blanked(cells, dialect.missing), dialect.date_order, problem)
    else:
        for code in (*missing_codes(dialect.missing), *encoder.codes):
            cells = cells.apply("Equal", code).choose(math.nan, cells)
        is_huge = cells.apply("Abs") > float(np.finfo(np.float32).max)
        numbers = cells.failing_where(is_huge, f"{a_cell} is no finite number")
    absent, scaled = numbers.apply("IsNaN"), numbers
    if encoder.limits is not None:
        scaled = scaled.apply("Clip", encoder.limits[0], encoder.limits[1])
    features = [absent.choose(0, (scaled - encoder.mean) / encoder.std).cast(FLOAT)]
    if encoder.flag_missing:
        features.append(absent.cast(FLOAT))
    for period in encoder.periods if isinstance(encoder, DateEncoder) else ():
        angle = (numbers / period % 1 * math.tau).cast(FLOAT)
        waves = (angle.apply(wave) for wave in ("Sin", "Cos"))
        features += [absent.choose(np.zeros((), np.float32), wave) for wave in waves]
    return list(map(_as_column, features))


def made_up_cells(encoder: Encoder, random: np.random.Generator) -> np.ndarray:
    """Cells to check `features_of` with: each category, and unknown, missing and far values."""
    if isinstance(encoder, CategoricalEncoder):
        known = [*encoder.values, *encoder.aliases, *encoder.rare[:: 1 + len(encoder.rare) // 500]]
        return np.array([*known, *(f" {v.upper()}" for v in known[:9]), "", "never seen"], object)
    assert isinstance(encoder, NumericEncoder)
    values = encoder.mean + encoder.std * np.append(random.normal(size=40), [-8, 8])
    if not isinstance(encoder, DateEncoder):
        return np.append(values.clip(-3e38, 3e38), [*encoder.codes, np.nan])
    moments = values.clip(-_LATEST / 5, _LATEST).astype(np.int64).astype("datetime64[s]")
    return np.array([*map(str, moments), ""], object)


def _as_column(value: Value) -> Value:
    return value.apply("Unsqueeze", np.array([1]))


def _blanked(cells: Value, spellings: list[str]) -> Value:
    if not spellings:
        return cells
    return cells.matches(_padded(any_of(map(_literal, spellings)))).choose("", cells)


def _one_hot(encoder: CategoricalEncoder, cells: Value) -> Value:
    patterns = {value: [_spellings_of(value)] for value in encoder.values}
    for alias, value in encoder.aliases.items():
        patterns.get(value, []).append(_spellings_of(alias))
    if (blank := encoder.aliases.get("", "")) in patterns:
        patterns[blank] += [_literal(word) for word in _NO_STRING if word.lower() not in patterns]
    groups = _in_groups([any_of(each) for each in patterns.values()])
    found = [(first, cells.look_up(group, _padded)) for first, group in groups]
    number = reduce(Value.__add__, ((each > 0).choose(each + first, 0) for first, each in found))
    problem = f"A cell of {show(encoder.name)} has mathematical letters. Normalise it to NFKC"
    number = number.failing_where(cells.matches(_UNKNOWN_LETTERS), problem)
    numbers = [*range(1, len(patterns) + 1), *([0] if encoder.has_other else [])]
    return _as_column(number).apply("Equal", np.array(numbers, float)).cast(FLOAT)


def _means(encoder: CategoricalEncoder, cells: Value) -> Value:
    """The rare values' mean targets, looked up by spelling: patterns would be too slow."""
    own = {value: number for number, value in enumerate(encoder.rare, 1)}
    own |= {alias: own[value] for alias, value in encoder.aliases.items() if value in own}
    forms = [form for v in own for form in (v, f"{v}.", f"{v}.0", v.upper(), v.title())]
    found = {text: fold_value(text) for text in (*forms, *encoder.written)}
    spellings = {text.encode().lower().decode(): own[v] for text, v in found.items() if v in own}
    if "" in own:
        words = set(map(str.lower, _NO_STRING)).difference(encoder.values)
        spellings = dict.fromkeys(sorted(words), own[""]) | spellings
    # A last cell that is never blank keeps the shapes whole, whatever the batch holds.
    cells = cells.graph.add("Concat", cells, np.array(["x"], object), axis=0)
    lower = cells.apply(
        "StringNormalizer", case_change_action="LOWER", is_case_sensitive=1, locale="C"
    )
    trimmed = lower.apply("StringSplit", maxsplit=0)
    cells.graph.nodes[-1].output.append(f"{trimmed.name}/parts")
    keys = trimmed.apply("Reshape", np.array([-1])).apply("Slice", np.array([0]), np.array([-1]))
    entries = {"keys_strings": list(spellings), "values_int64s": list(spellings.values())}
    places = keys.apply("LabelEncoder", **entries, default_int64=0)
    cells.graph.nodes[-1].domain = ML_OPSET.domain
    table = np.pad(np.array(encoder.means, np.float32).T, ((1, 0), (0, 0)))
    return cells.graph.add("Gather", table, places)


def _in_groups(patterns: list[str]) -> Iterator[tuple[int, dict[int, str]]]:
    """Groups of patterns small enough for RE2, each numbered from 1, with its offset."""
    first, size = 0, 0
    for end, pattern in enumerate(patterns, 1):
        size += len(pattern)
        if size > _LONGEST_PATTERN or end == len(patterns):
            yield first, dict(enumerate(patterns[first:end], 1))
            first, size = end, 0


def _seconds_of(text: Value, order: str | None, problem: str) -> Value:
    """Seconds since 1970, or NaN for no date. Any other text stops the run, with `problem`."""
    forms = _date_forms(order)

    def whole(chosen: list[str], **fields: str) -> str:
        days = any_of(form.format(**_ANY | fields) for form in chosen)
        return "(?i)" + _padded(days + _CLOCK)

    def field(name: str) -> Value:
        chosen = [form for form in forms if f"{{{name}}}" in form]
        return text.look_up(_FIELDS[name], lambda pattern: whole(chosen, **{name: pattern}))

    century, year = field("century"), field("year")
    year += (century > 0).choose(century * 100, (year > 68).choose(1900, 2000))
    month, day = field("month") + field("name"), field("day")

    is_number = text.matches(r"[ \t]*\d{4,19}(?:\.\d+)?[ \t]*")
    is_compact = text.matches(r"[ \t]*(?:1[89]|2[01])\d\d(?:\d{4})?(?:\.0)?[ \t]*")
    number = is_number.choose(text, "0").cast(DOUBLE)
    compact = (number < 10_000).choose(number * 10_000 + 101, number)
    year = is_compact.choose(compact // 10_000, year)
    month = is_compact.choose(compact // 100 % 100, month)
    day = is_compact.choose(compact % 100, day.apply("Max", 1))

    days = _first_of_month(year, month) + day - 1
    exists = (month > 0) & (month < 13) & (day > 0) & (days < _first_of_month(year, month + 1))
    is_date = (text.matches(whole(forms)) | is_compact) & exists
    is_count = is_number & ~is_compact
    is_blank = text.matches("(?i)" + _padded(any_of(map(_literal, sorted(MISSING)))))
    seconds = is_count.choose(_seconds_of_count(number), days * DAY + _clock(text))
    seconds = is_blank.choose(float("nan"), seconds)
    return seconds.failing_where(~(is_date | is_count | is_blank), problem)


def _date_forms(order: str | None) -> list[str]:
    """The patterns of dates. No text fits two of them in different ways."""
    years = ("{century}{year}", "{year}")
    forms = ["{century}{year}-{month}", "{century}{year}年 ?{month}月 ?{day}日?"]
    for mark in ("- ?", "/ ?", r"\. ?"):
        forms.append(mark.join([years[0], "{month}", "{day}"]))
        if order == "dmy":
            forms += [mark.join(["{day}", "{month}", year]) for year in years]
        elif order == "mdy" and "." not in mark:  # With points, the day comes first if it can.
            forms += [mark.join(["{month}", "{day}", year]) for year in years]
        elif order == "ymd":
            forms.append(mark.join(["{year}", "{month}", "{day}"]))
    day = "{day}(?:st|nd|rd|th)?"
    worded = [[years[0], "{name}", day]]
    worded += [[*two, year] for two in ([day, "{name}"], ["{name}", day]) for year in years]
    return forms + [_WEEKDAY + "[-/., ]+".join(words) for words in worded]


def _first_of_month(year: Value, month: Value) -> Value:
    """The month's first day, in days since 1970. Years start in March, so leap days are last."""
    year -= (month < 3).cast(DOUBLE)
    leap_days = year // 4 - year // 100 + year // 400
    return year * 365 + leap_days + ((month + 9) % 12 * 153 + 2) // 5 - _DAYS_BEFORE_1970


def _clock(text: Value) -> Value:
    """The seconds to add to the day, to the millisecond. The form has been checked elsewhere."""

    def digits(before: str, below: int, spelling: str = "{:02}", after: str = "") -> Value:
        spellings = {number: spelling.format(number) for number in range(1, below)}
        return text.look_up(spellings, lambda pattern: f"(?is){before}{pattern}{after}.*")

    hour = digits("[^:]*[t ]", 25, "0?{}", ":")
    hour = text.matches("(?is).*:.*[ap]m.*").choose(hour % 12, hour)
    hour += text.matches("(?is).*:.*pm.*").choose(12, 0)
    offset = digits(".*:.*[-+]", 100) * 60 + digits(r".*:.*[-+]\d\d:?", 100)
    offset *= text.matches("(?s).*:.*-.*").choose(-1, 1)
    seconds = (hour * 60 + digits("[^:]*:", 60) - offset) * 60 + digits(r"[^:]*:\d\d:", 100)
    for place in range(3):
        seconds += digits(r"[^:]*:\d\d:\d\d[.,]" + r"\d" * place, 10, "{}") / 10 ** (place + 1)
    return seconds


def _seconds_of_count(number: Value) -> Value:
    """Seconds since 1970, from a spreadsheet's serial or from Unix time in any unit."""
    unix = number
    for _ in range(3):
        unix = (unix > 1e11).choose(unix / 1000, unix)
    return (number < 100_000).choose(((number - _SERIAL_OF_1970) * DAY).apply("Round"), unix)


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() or c > "\x7f" else rf"\x{ord(c):02x}" for c in text)


def _padded(pattern: str) -> str:
    return f"{_one_of(PADDING)}*{pattern}{_one_of(PADDING)}*"


def _spellings_of(value: str) -> str:
    """An RE2 pattern for all the texts that `fold_value` turns into this value."""
    body = _unfolded(unicodedata.normalize("NFD", value))
    if not value.strip("."):
        return body
    points = _one_of(c for key in (".", "..", "...") for c in _folding_sources()[key] | {"."})
    if re.fullmatch(_WHOLE, value):
        return body + any_of([f"{points}*", f"{_unfolded('.')}{_unfolded('0')}+"])
    needs_point = value[-1] in PADDING or re.fullmatch(rf"{_WHOLE}\.0+", value)
    return body + points + ("+" if needs_point else "*")


def _unfolded(text: str) -> str:
    """A pattern for the texts that fold to `text`. One character may give several, as ß does."""
    sources = _folding_sources()
    if len(text) <= 1:
        return text and _one_of({text} | sources.get(text, set()))
    middle = len(text) // 2
    near = range(max(0, middle - _LONGEST_EXPANSION), min(len(text), middle + _LONGEST_EXPANSION))

    def across(cut: int) -> list[tuple[int, int]]:
        starts = range(max(0, cut - _LONGEST_EXPANSION), cut)
        ends = range(cut + 1, min(len(text), cut + _LONGEST_EXPANSION) + 1)
        return [(start, end) for start in starts for end in ends if text[start:end] in sources]

    cuts = sorted((cut for cut in near if cut), key=lambda cut: abs(cut - middle))
    cut = next((cut for cut in cuts if not across(cut)), middle)
    ways = [_unfolded(text[:cut]) + _unfolded(text[cut:])]
    ways += [
        _unfolded(text[:start]) + _one_of(sources[text[start:end]]) + _unfolded(text[end:])
        for start, end in across(cut)
    ]
    return any_of(ways) if len(ways) > 1 else ways[0]


def _one_of(characters: Iterable[str]) -> str:
    return f"[{_literal(''.join(sorted(set(characters))))}]"


@cache
def _folding_sources() -> dict[str, set[str]]:
    """For a folded and decomposed text, the other characters that become it."""
    sources = defaultdict(set)
    for character in map(chr, range(0x30000)):
        folded = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", character).casefold())
        if folded != character and not any(ord(character) in each for each in _LEFT_OUT):
            sources[folded].add(character)
    return dict(sources)
