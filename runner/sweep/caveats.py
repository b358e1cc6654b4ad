"""What a reader of the leaderboard must know: which trials are not as the sweep planned them."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from runner.common.words import first_few
from runner.errors import StoreError, warn
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import SweepRecord, TrialRecord
from runner.sweep.basis import affects_result


class Departure(NamedTuple):
    """How a trial was resumed with other settings: by itself, or from an edited config.yaml."""

    step: int
    overrides: str

    @property
    def reason(self) -> str:
        return (
            f"It went on with {self.overrides} before it had finished, so it isn't ranked. "
            "To have the sweep run it again, move its folder away."
        )


def departure_of(trial: TrialRecord) -> Departure | None:
    folder = RunFolder(trial["dir"])
    try:
        changes = [
            (int(resume["step"]), key, change["to"])
            for resume in folder.read_record()["resumes"]
            for key, change in resume["changed"].items()
            if affects_result(key)
        ]
    except (StoreError, LookupError, TypeError, ValueError, AttributeError):
        if folder.record.exists():
            warn(f"{folder.record} is damaged, so the sweep can't check that trial.")
        return None
    last = {key: "null" if value is None else value for _, key, value in changes}
    overrides = " ".join(f"{key}={value}" for key, value in last.items())
    return Departure(changes[0][0], overrides) if changes else None


def foreign_code(trial: TrialRecord, sweep: SweepRecord) -> list[str]:
    """The files that it ran, when resumed by itself, in a version that the sweep never had."""
    kept = [item for basis in sweep.get("bases", ()) for item in basis["code_files"].items()]
    names, digests = {name for name, _ in kept}, {digest for _, digest in kept}
    with suppress(StoreError, LookupError, TypeError, AttributeError):
        versions = RunFolder(trial["dir"]).read_record()["code"]
        ran = (item for version in versions for item in version["files"].items())
        return sorted({name for name, digest in ran if name in names and digest not in digests})
    return []


def caveats(sweep: SweepRecord) -> list[str]:
    """Each as a sentence or two."""
    done = [trial for trial in sweep["trials"] if trial["status"].is_done]
    found = []
    for number, basis in list(enumerate(sweep.get("bases", ())))[1:]:
        before = [trial["number"] for trial in done if min(trial.get("bases", [0])) < number]
        after = [trial["number"] for trial in done if max(trial.get("bases", [0])) >= number]
        if before and after:
            found.append(
                f"The trials may not compare. {_named(before)} ran before a change of "
                f"{' and '.join(basis['changed'])}, and {_named(after).lower()} after it."
            )
    by_caveat = defaultdict(list)
    for trial in (trial for trial in done if "caveat" in trial):
        by_caveat[trial["caveat"]].append(trial["number"])
    return found + [f"{_named(numbers)} {caveat}" for caveat, numbers in by_caveat.items()]


def _named(numbers: list[int]) -> str:
    return f"Trial{'s' * (len(numbers) > 1)} {first_few(map(str, numbers), 10)}"
