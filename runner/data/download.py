"""Fetch a gzipped file once, and keep it only if its content is the expected one."""

import gzip
import hashlib
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from runner.data.progress import progress_bar
from runner.errors import DataError

TIMEOUT_SECONDS = 20
MAX_BYTES = 256 * 2**20
"""Packed or unpacked. Far above any file that is fetched, so that a wrong mirror is cut off."""


class _UnusableError(Exception):
    """One address did not give the file. The next may."""


def has_content(path: Path, sha256: str) -> bool:
    """Whether the file unpacks to this digest. Mirrors gzip the same content differently."""
    digest = hashlib.sha256()
    try:
        with gzip.open(path) as file:
            while file.tell() <= MAX_BYTES and (block := file.read(2**20)):
                digest.update(block)
    except (OSError, EOFError, zlib.error):
        return False
    return digest.hexdigest() == sha256


def download(urls: Sequence[str], target: Path, sha256: str, advice: str) -> Path:
    """`target`, fetched from the first address that has it unless it is there already."""
    if has_content(target, sha256):
        return target
    partial = target.with_name(f"{target.name}.partial")
    failures = []
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if has_content(target, sha256):
                return target  # Another run fetched it while this one waited.
            for url in urls:
                try:
                    _fetch(url, partial, target.name)
                    if not has_content(partial, sha256):
                        raise _UnusableError("the checksum is wrong, so the file was discarded")
                    return partial.replace(target)
                except _UnusableError as error:
                    failures.append(f"  {url}: {error}")
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(
            f"{target.name} can't be saved in {target.parent} ({error.strerror}). "
            "Set RUNNER_CACHE to a writable folder."
        ) from error
    raise DataError("\n".join([f"{target.name} could not be downloaded.", *failures, advice]))


def _fetch(url: str, partial: Path, title: str) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    print(f"Downloading {url}", file=sys.stderr, flush=True)
    with partial.open("wb", buffering=0) as file:
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                total = int(response.headers.get("Content-Length") or 0)
                with progress_bar(title, total or None, in_bytes=True) as advance:
                    while block := response.read(2**16):
                        advance(file.write(block))
                        if file.tell() > MAX_BYTES:
                            raise _UnusableError("the file is far larger than the real one")
        except (OSError, HTTPException, ValueError) as error:
            status = getattr(error, "code", None)
            reason = f"HTTP {status}" if status else getattr(error, "reason", error)
            raise _UnusableError(str(reason)) from error
        if file.tell() < total:
            raise _UnusableError(f"the connection closed after {file.tell():,} of {total:,} bytes")
