"""Reading a run's files for work that builds on them. A damaged one is named."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal

from runner.common import findings
from runner.common.files.atomic import read_json, to_json
from runner.common.files.yaml_files import read_yaml
from runner.common.graph_record import Graph
from runner.common.shapes import misfit, misfit_among, required
from runner.common.status import Status
from runner.common.trees import ABSENT, Tree, lookup
from runner.errors import ConfigError, StoreError
from runner.store.migrations import split_names, upgraded_inputs, with_targets
from runner.store.records import Best, KeptWeights, Metrics, Result, RunRecord
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.experiment.assembly.data import SplitRows
    from runner.experiment.model_files import InputsRecord

_SECTIONS = ("run", "model", "data", "split", "loader", "task", "trainer", "monitor", "hooks")
_RESULT = {"status": Literal[*Status], "steps": int, "epochs": int, "metrics": Metrics}
_RESULT |= {"best": Best | None, "error": str | None}
_REFERENCE: dict[str, object] = {"key": list, "expression": str, "value": object}
_INPUTS = {"task": str, "classes": list | None, "inputs": list | dict | str | None}
_INPUTS |= {"kind": str | None, "settings": dict | None}


class DamageError(StoreError):
    """A file is not as runner wrote it. The command stops before it has changed anything."""


def damaged(path: Path, problem: str) -> DamageError:
    return DamageError(f"{path} is damaged: {problem}. Put it back from a copy.")


def read_record(folder: RunFolder) -> RunRecord:
    record = folder.read_record()
    # A reference's path may have any key that YAML allows.
    if key := misfit({**record, "references": []}, RunRecord):
        raise damaged(folder.record, f"'{key}' is missing, or not what runner wrote")
    for version in record.get("code", ()):
        for path in map(PurePosixPath, (version["folder"], *version["files"])):
            if path.is_absolute() or ".." in path.parts:
                raise damaged(folder.record, "'code' names a file outside the run")
    references = record.get("references", [])
    if misfit(references, list[dict[str, object]]) is not None or any(
        misfit_among(dict(each), _REFERENCE) or not each["key"] for each in references
    ):
        raise damaged(folder.record, "'references' is not what runner wrote")
    if "data" in record and "train" not in record["data"]["rows"]:
        raise damaged(folder.record, "'data' is not what runner wrote")
    if "data" not in record and folder.weights("last").exists():
        raise damaged(folder.record, "'data' is missing")
    return record


def read_config(folder: RunFolder, record: RunRecord) -> Tree:
    """config.yaml, with today's names for what has moved."""
    return with_targets(read_config_as_written(folder, record))


def read_config_as_written(folder: RunFolder, record: RunRecord) -> Tree:
    """A file that was cut short may still be YAML, and defaults must not fill its gaps."""
    try:
        tree = read_yaml(folder.config)
    except ConfigError as error:
        raise DamageError(f"The run's config is damaged. {error}") from None
    written = record.get("config", {})
    found = as_json(tree)
    missing = [key for key in written if key not in found]
    missing += [key for key in _SECTIONS if not isinstance(found.get(key), dict)]
    missing += ["facts.total_steps"] * (lookup(found, "facts.total_steps") is ABSENT)
    last = next(reversed(written), "")
    if isinstance(section := written.get(last), dict):
        missing += [f"{last}.{key}" for key in section if lookup(found, (last, key)) is ABSENT]
    if missing:
        raise damaged(folder.config, f"'{missing[0]}' is missing, or not what runner wrote")
    return tree


def as_json(tree: Mapping[str, object]) -> Tree:
    """As it would be read back from a JSON file."""
    return dict(json.loads(to_json(tree, indent=None)))


def digest_of(content: Mapping[str, object]) -> str:
    values = {key: value for key, value in as_json(content).items() if key != "format"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def refuse_remains(folder: RunFolder) -> None:
    """A run that has lost one of these files must not be taken for a place to start a new one."""
    for file in (folder.record, folder.config):
        if not file.exists() and folder.weights("last").exists():
            raise DamageError(f"{file} is missing. Put it back, or choose another run.dir.")


def read_result(folder: RunFolder) -> Result:
    result = folder.read_result()
    kept = misfit(result.get("best_weights", []), list[KeptWeights]) is not None
    if key := misfit_among(result, _RESULT) or "best_weights" * kept:
        raise damaged(folder.result, f"'{key}' is missing, or not what runner wrote")
    return result


def read_inputs(folder: RunFolder, record: RunRecord | None = None) -> InputsRecord:
    inputs: InputsRecord = read_json(folder.preprocessing)  # type: ignore[assignment]
    if key := misfit_among(dict(inputs), _INPUTS):
        raise damaged(folder.preprocessing, f"'{key}' is missing, or not what runner wrote")
    if record and record.get("inputs_digest") not in (None, digest_of(inputs)):
        findings.fail(
            "edited_preprocessing",
            f"{folder.preprocessing} is damaged or was edited, so the model may get other inputs "
            "than in training. Put it back from a copy.",
        )
    return upgraded_inputs(inputs)  # type: ignore[return-value,arg-type]


def read_graph(folder: RunFolder) -> Graph:
    graph = read_json(folder.graph, Graph)
    if key := next((key for key in required(Graph) if key not in graph), None):
        raise damaged(folder.graph, f"'{key}' is missing")
    return graph


def read_split_rows(folder: RunFolder, record: RunRecord) -> SplitRows:
    import numpy as np

    path, recorded = folder.split_rows, record.get("split_digest")
    if not path.exists():
        if recorded:
            raise DamageError(f"{path} is missing. Put it back from a copy.")
        return {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            rows = {name: np.asarray(stored[name]) for name in split_names(stored)}
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise damaged(path, "it is not the archive that runner wrote") from None
    are_rows = all(each.ndim == 1 and each.dtype.kind in "iu" for each in rows.values())
    is_whole = are_rows and "train" in rows and rows.keys() <= {"train", "val", "test"}
    if not is_whole or recorded not in (None, split_digest(rows)):
        raise damaged(path, "it does not hold the rows of the run's splits")
    return rows


def split_digest(rows: SplitRows) -> str:
    digest = hashlib.sha256()
    for name in sorted(rows):
        digest.update(name.encode() + rows[name].astype("<i8").tobytes())
    return digest.hexdigest()[:16]
