"""Reading a run's files for work that builds on them. Each error names the damaged file."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NotRequired, cast

from typing_extensions import TypedDict

from runner.common import findings
from runner.common.artefacts import Graph
from runner.common.files.json_files import read_json, to_json
from runner.common.files.yaml_files import read_yaml
from runner.common.status import Status
from runner.common.trees import ABSENT, Tree, lookup
from runner.errors import ConfigError, StoreError
from runner.store.migrations import split_names, upgraded_inputs
from runner.store.records import Best, KeptWeights, Metrics, Result, RunRecord, first_misfit
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.experiment.assembly.data import SplitRows
    from runner.experiment.model_files import InputsRecord

_SECTIONS = ("run", "model", "data", "split", "loader", "task", "trainer", "monitor", "hooks")


class _StoredResult(TypedDict):
    status: Status
    steps: int
    epochs: int
    metrics: Metrics
    best: Best | None
    error: str | None
    best_weights: NotRequired[list[KeptWeights]]


class _StoredInputs(TypedDict):
    task: str
    classes: list[object] | None
    inputs: list[object] | dict[str, object] | str | None
    kind: str | None
    settings: dict[str, object] | None


class DamageError(StoreError):
    """A file is not as runner wrote it. The command stops before it has changed anything."""


def damaged(path: Path, problem: str) -> DamageError:
    return DamageError(f"{path} is damaged: {problem}. Put it back from a copy.")


def read_record(folder: RunFolder) -> RunRecord:
    record = folder.read_record()
    _require_shape(folder.record, record, RunRecord)
    for version in record.get("code", ()):
        for path in map(PurePosixPath, (version["folder"], *version["files"])):
            if path.is_absolute() or ".." in path.parts:
                raise damaged(folder.record, "'code' names a file outside the run")
    if not all(each["key"] for each in record.get("references", ())):
        raise damaged(folder.record, "'references' is not what runner wrote")
    if "data" in record and "train" not in record["data"]["rows"]:
        raise damaged(folder.record, "'data' is not what runner wrote")
    if "data" not in record and folder.weights("last").exists():
        raise damaged(folder.record, "'data' is missing")
    return record


def read_config(folder: RunFolder, record: RunRecord) -> Tree:
    """Read config.yaml, refusing a truncated one: it may parse, and defaults would fill it."""
    try:
        tree = read_yaml(folder.config)
    except ConfigError as error:
        raise DamageError(f"The run's config is damaged. {error}") from None
    written = record.get("config", {})
    found = as_json(tree)
    missing = [key for key in written if key not in found]
    missing += [key for key in _SECTIONS if not isinstance(found.get(key), dict)]
    if lookup(found, "facts.total_steps") is ABSENT:
        missing.append("facts.total_steps")
    last = next(reversed(written), "")
    if isinstance(section := written.get(last), dict):
        missing += [f"{last}.{key}" for key in section if lookup(found, (last, key)) is ABSENT]
    if missing:
        raise damaged(folder.config, f"'{missing[0]}' is missing, or not what runner wrote")
    return tree


def as_json(tree: Mapping[str, object]) -> Tree:
    """The tree as it would be read back from a JSON file."""
    return dict(json.loads(to_json(tree, indent=None)))


def digest_of(content: Mapping[str, object]) -> str:
    values = {key: value for key, value in as_json(content).items() if key != "format"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def refuse_remains(folder: RunFolder) -> None:
    """Refuse to start a run in a folder that has weights but has lost its record or config."""
    for file in (folder.record, folder.config):
        if not file.exists() and folder.weights("last").exists():
            raise DamageError(f"{file} is missing. Put it back, or choose another run.dir.")


def read_result(folder: RunFolder) -> Result:
    result = folder.read_result()
    _require_shape(folder.result, result, _StoredResult)
    return result


def read_inputs(folder: RunFolder, record: RunRecord | None = None) -> InputsRecord:
    inputs = read_json(folder.preprocessing)
    _require_shape(folder.preprocessing, inputs, _StoredInputs)
    if record and record.get("inputs_digest") not in (None, digest_of(inputs)):
        findings.fail(
            "edited_preprocessing",
            f"{folder.preprocessing} is damaged or was edited, so the model may get other inputs "
            "than in training. Put it back from a copy.",
        )
    return cast("InputsRecord", upgraded_inputs(dict(inputs)))


def read_graph(folder: RunFolder) -> Graph:
    graph = read_json(folder.graph, Graph)
    if key := next((key for key in Graph.__annotations__ if key not in graph), None):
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


def _require_shape(path: Path, content: Mapping[str, object], record: type) -> None:
    if (key := first_misfit(content, record)) is not None:
        raise damaged(path, f"'{key}' is missing, or not what runner wrote")
