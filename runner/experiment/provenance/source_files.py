"""Which files a run was trained on, so that no output replaces one.

run.json holds digests and no paths, since a path may contain a secret or a value from the
environment. Paths are relative to the run's working folder, so a project can be moved whole.
"""

import hmac
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from runner.common.trees import is_within
from runner.experiment.provenance import environment
from runner.experiment.saved import SavedRun

_MOST_LISTED = 200
"""With more files, as of images, a digest stands for all of one suffix in one folder."""


def record_source_files(run: SavedRun, files: Collection[Path]) -> None:
    """Add to those of earlier starts, as the data may have moved between them."""
    if not files:
        return
    if len(files) > _MOST_LISTED:
        files = set(map(_with_siblings, files))
    keys = environment.keys_from_environment(run.config)
    is_private = any(is_within(key, "data") for key in keys)
    secret = environment.user_secret() if is_private else None  # So that no guess can be tested.
    digests = _digests(run, files, Path(run.record["workdir"]), secret)
    run.record["source_files"] = sorted({*run.record.get("source_files", ()), *digests})


def is_source_file(run: SavedRun, file: Path) -> bool:
    recorded = set(run.record.get("source_files", ()))
    names = (file, _with_siblings(file), _with_siblings(file.resolve()))
    secrets = {None, environment.user_secret() if "environment" in run.record else None}
    return any(
        recorded & _digests(run, names, workdir, secret)
        for workdir in run.workdirs
        for secret in secrets
    )


def _with_siblings(file: Path) -> Path:
    return file.with_name(f"*{file.suffix}")


def _digests(run: SavedRun, files: Iterable[Path], workdir: Path, secret: bytes | None) -> set[str]:
    key, start, digests = run.record["id"].encode() + (secret or b""), workdir.resolve(), set()
    for file in (Path(each).resolve() for each in files):
        name = os.path.relpath(file, start) if file.drive == start.drive else str(file)
        # Letter case plays no part on macOS and Windows.
        digests.add(hmac.digest(key, os.fsencode(name.casefold()), "sha256").hex()[:16])
    return digests
