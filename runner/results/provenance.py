"""Whether runs were trained by the same code, on the same data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from runner.common.words import first_few
from runner.results.entries import SHORT_DIGEST, RunEntry
from runner.store.records import CodeVersion

_LIBRARIES = ("runner", "torch")


class Provenance(NamedTuple):
    """`rows` has a text for each run, under what differs: `code`, `data` or a library's name."""

    rows: dict[str, list[str]]
    warnings: list[str]


def provenance_of(runs: Sequence[RunEntry], labels: Sequence[str]) -> Provenance:
    rows, warnings = {}, []
    for run, label in zip(runs, labels, strict=True):
        if len(versions := run.code_versions) > 1:
            changes = (
                f"{first_few(_changed([a, b]))} at step {b['step']:,}"
                for a, b in pairwise(versions)
            )
            warnings.append(
                f"{label} was trained by {len(versions)} versions of the code. "
                f"Changed: {'; '.join(changes)}."
            )
    code = list(map(code_of, runs))
    latest = [run.code_versions[-1] for run in runs if run.code_versions]
    # A file that only some runs have goes with a setting of theirs, such as another model.
    if files := _changed(latest, ignored={None}):
        warnings.append(
            f"The runs were trained by different code, in {first_few(files)}: "
            f"{_sides(code, labels)}."
        )
    if warnings or len(set(code) - {""}) > 1:
        rows["code"] = code
    if data := _different_data(runs):
        rows["data digest"] = data
        warnings.append(
            "The runs were trained on different data, or on data that was prepared differently: "
            f"{_sides(data, labels)}."
        )
    for library in _LIBRARIES:
        used = [_stored(run, "versions", library) for run in runs]
        if len(set(used) - {""}) > 1:
            rows[f"{library} version"] = used
            warnings.append(
                f"The runs used different versions of {library}: {_sides(used, labels)}."
            )
    return Provenance(rows, warnings)


def code_of(run: RunEntry) -> str:
    return " > ".join(version["digest"][:SHORT_DIGEST] for version in run.code_versions)


def _changed(versions: Sequence[CodeVersion], ignored: Set[None] = frozenset()) -> list[str]:
    """The files that differ in content, or that only some of the versions have."""
    files: list[Mapping[str, str]] = [version["files"] for version in versions]
    names = sorted({name for each in files for name in each})
    return [name for name in names if len({each.get(name) for each in files} - ignored) > 1]


def _different_data(runs: Sequence[RunEntry]) -> list[str]:
    """A digest may depend on the split, so only runs that were split alike are held together."""
    by_split: dict[str, list[int]] = defaultdict(list)
    for place, run in enumerate(runs):
        split = sorted(item for item in run.settings.items() if item[0].startswith("split."))
        by_split[repr(split)].append(place)
    digests = [_stored(run, "data", "fingerprint") for run in runs]
    differing = (p for p in by_split.values() if len({digests[at] for at in p} - {""}) > 1)
    places = {place for each in differing for place in each}
    return (
        [digest[:SHORT_DIGEST] * (at in places) for at, digest in enumerate(digests)]
        if places
        else []
    )


def _stored(run: RunEntry, section: str, key: str) -> str:
    values = run.record.get(section)
    return str(values.get(key) or "") if isinstance(values, dict) else ""


def _sides(values: Sequence[str], labels: Sequence[str]) -> str:
    having = defaultdict(list)
    for value, label in zip(values, labels, strict=True):
        if value:
            having[value].append(label)
    return first_few(f"{value} ({first_few(names)})" for value, names in having.items())
