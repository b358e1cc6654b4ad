"""Dates in the spellings of data/frames/dates.py, read by ONNX operators."""

from runner.data.frames.dates import DAY, MONTHS
from runner.data.frames.numbers import MISSING
from runner.domains.tables.raw_export.graph import DOUBLE, Value, any_of
from runner.domains.tables.raw_export.spellings import literal, padded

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


def seconds_of(text: Value, order: str | None, problem: str) -> Value:
    """Since 1970, or NaN for no value. Any other text stops the run, with `problem`."""
    forms = _forms(order)

    def whole(chosen: list[str], **fields: str) -> str:
        days = any_of(form.format(**_ANY | fields) for form in chosen)
        return "(?i)" + padded(days + _CLOCK)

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
    is_blank = text.matches("(?i)" + padded(any_of(map(literal, sorted(MISSING)))))
    seconds = is_count.choose(_of_count(number), days * DAY + _clock(text))
    seconds = is_blank.choose(float("nan"), seconds)
    return seconds.failing_where(~(is_date | is_count | is_blank), problem)


def _forms(order: str | None) -> list[str]:
    """No text fits two of them in different ways."""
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
    """In days since 1970. Years are counted from March, which puts a leap day last."""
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


def _of_count(number: Value) -> Value:
    """A spreadsheet's serial, or Unix time in any unit."""
    unix = number
    for _ in range(3):
        unix = (unix > 1e11).choose(unix / 1000, unix)
    return (number < 100_000).choose(((number - _SERIAL_OF_1970) * DAY).apply("Round"), unix)
