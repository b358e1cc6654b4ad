"""How a rerun, once it is built, compares with the run that it repeats."""

from runner.common.trees import is_within
from runner.experiment.assembly.training import Training
from runner.experiment.job import Origin
from runner.experiment.provenance import changes, fingerprint
from runner.store.records import RunRecord


def doubts(origin: Origin, new: RunRecord, training: Training) -> list[str]:
    """The differences that no override has asked for."""
    old, found = origin.record, []
    asked = [key for key in origin.changed if not changes.is_location(key)]
    if not any(is_within(key, "data", "split", "task", "loader.inputs") for key in asked):
        if _has_other_data(old, new, training):
            found.append(f"The data has changed since {origin.shown} was trained.")
        elif old.get("split_digest") not in (None, new.get("split_digest")):
            found.append("The data is split into other rows than before.")
    before, now = old.get("initial_weights"), new.get("initial_weights")
    if before and now and before["digest"] != now["digest"] and "init_from" not in asked:
        found.append(f"The weights of init_from, in {now['file']}, have changed.")
    pairs = {key: (old.get(key), new.get(key)) for key in ("device", "processes")}
    pairs = {} if any(key.startswith("trainer.device") for key in asked) else pairs
    pairs |= {key: (old.get("versions", {}).get(key), now) for key, now in new["versions"].items()}
    if other := [f"{key} is {b}, not {a}" for key, (a, b) in pairs.items() if a not in (None, b)]:
        found.append(f"The setup differs: {'; '.join(other)}.")
    return found


def _has_other_data(old: RunRecord, new: RunRecord, training: Training) -> bool:
    if "data" not in old:
        return False
    splits, loader = training.data.splits, training.data.loaders["train"]
    return old["data"]["fingerprint"] != new["data"]["fingerprint"] or not fingerprint.probes_agree(
        old["data"]["probes"], splits, loader, 0, 0
    )
