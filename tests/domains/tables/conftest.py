import itertools
import warnings

import pytest

from runner.common import findings
from runner.domains.tables.reader import load_table
from runner.errors import RunnerWarning


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a new file."""
    numbers = itertools.count()

    def save(content, suffix=".csv"):
        path = tmp_path / f"table{next(numbers)}{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def load(save):
    """Loads a file or its content, all of it for training. It gets `warnings` and `decisions`."""

    def load(content, target="y", **options):
        path = save(content) if isinstance(content, str | bytes) else content
        said = []
        with warnings.catch_warnings(record=True) as caught, findings.allow(say=said.append):
            warnings.simplefilter("always", RunnerWarning)
            splits = load_table(path, target, **{"split": {"val": 0}} | options)
        splits.warnings = "\n".join(str(warning.message) for warning in caught)
        splits.decisions = "\n".join(said)
        splits.types = {row[0]: row[1] for row in splits.tables["Columns"]["rows"]}
        return splits

    return load


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts text files into blocks of a few lines, as happens to large ones."""
    monkeypatch.setattr("runner.data.frames.sources.delimited.BLOCK", 8)
    monkeypatch.setattr("runner.data.frames.sources.json_lines.BLOCK", 64)
