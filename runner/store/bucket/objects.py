"""The objects under one address, through obstore. Only the process of `process.py` calls it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

from runner.errors import ConfigError, StoreError, import_extra

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode, UpdateVersion
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

T = TypeVar("T")
R = TypeVar("R")
SECONDS_VARIABLE = "RUNNER_LEASE_SECONDS"
_PART_BYTES = 2**23
_MOST_PARTS = 9000
_PASSING = ("408", "409", "429", "5")
"""The HTTP statuses, or their first digit, after which a request is worth repeating."""


class UnreachableError(StoreError):
    """The store refuses a request, or doesn't answer."""


class ConflictError(StoreError):
    """A conditional request found the object changed."""


class Stored(NamedTuple):
    size: int
    etag: str
    modified: float
    """By the store's clock."""
    version: UpdateVersion

    @classmethod
    def of(cls, meta: ObjectMeta) -> Stored:
        version = _version(meta["e_tag"], meta["version"])
        return cls(meta["size"], etag_of(version), meta["last_modified"].timestamp(), version)


@dataclass
class Objects:
    """Names are relative to `address`, and the empty name is the address itself."""

    address: str
    patience: float = 0.25
    """For how many of the lease's periods a failing request is repeated."""

    def under(self, name: str) -> Objects:
        return Objects(f"{self.address}/{name}", self.patience)

    def listed(self, folder: str = "") -> dict[str, Stored]:
        """Every object under the folder, from all the listing's pages."""
        metas = self._ask(lambda store: store.list(self._key(folder) or None).collect())
        found = {self._name(meta["path"]): Stored.of(meta) for meta in metas}
        # Consoles and file system drivers make an empty object for each folder.
        folders = {str(parent) for name in found for parent in Path(name).parents}
        return {name: each for name, each in found.items() if name and name not in folders}

    def children(self) -> tuple[list[str], list[str]]:
        """The names of the files, and of the folders, directly under the address."""
        found = self._ask(lambda store: store.list_with_delimiter(self._key("") or None))
        files = [name for meta in found["objects"] if (name := self._name(meta["path"]))]
        return files, list(map(self._name, found["common_prefixes"]))

    def about(self, name: str) -> Stored | None:
        try:
            return Stored.of(self._ask(lambda store: store.head(self._key(name))))
        except FileNotFoundError:
            return None

    def read(self, name: str) -> tuple[bytes, Stored] | None:
        def get(store: ObjectStore) -> tuple[bytes, Stored]:
            answer = store.get(self._key(name))
            about = Stored.of(answer.meta)
            return bytes(answer.bytes()), about

        try:
            return self._ask(get)
        except FileNotFoundError:
            return None

    def download(self, name: str, about: Stored, file: Path) -> Stored | None:
        """Write one version of the object to `file`, and say which. None if it is gone."""
        if about.size <= _PART_BYTES // 8:
            found = self.read(name)
            file.write_bytes(found[0] if found else b"")
            return found[1] if found else None

        def get_part(start: int) -> None:
            def get(store: ObjectStore) -> bytes:
                part, tag = (start, min(start + _PART_BYTES, about.size)), about.version["e_tag"]
                options = {"range": part, "if_match": tag}
                return bytes(store.get(self._key(name), options=options).bytes())  # type: ignore[arg-type]

            with file.open("r+b") as target:
                target.seek(start)
                target.write(self._ask(get, is_large=True))

        file.write_bytes(b"")
        try:
            in_parallel(get_part, range(0, about.size, _PART_BYTES))
        except (ConflictError, FileNotFoundError):  # A live run has replaced it.
            return (now := self.about(name)) and self.download(name, now, file)
        return about

    def write(self, name: str, content: bytes, mode: PutMode = "overwrite") -> UpdateVersion:
        key, is_large = self._key(name), len(content) > _PART_BYTES // 8
        put = self._ask(lambda s: s.put(key, content, mode=mode, use_multipart=False), is_large)
        return _version(put["e_tag"], put["version"])

    def upload(self, name: str, file: BinaryIO, size: int) -> UpdateVersion:
        file.seek(0)
        if size <= _PART_BYTES:
            return self.write(name, file.read(size))

        def put(store: ObjectStore) -> UpdateVersion:
            file.seek(0)
            part = max(_PART_BYTES, size // _MOST_PARTS)
            done = store.put(self._key(name), file, chunk_size=part, max_concurrency=8)
            return _version(done["e_tag"], done["version"])

        return self._ask(put, is_large=True)

    def copy(self, name: str, to: Objects) -> None:
        self._ask(lambda store: store.copy(self._key(name), to._key(name)), is_large=True)

    def delete(self, names: Iterable[str]) -> None:
        def delete_one(name: str) -> None:
            try:
                self._ask(lambda store: store.delete(self._key(name)))
            except FileNotFoundError:
                return

        in_parallel(delete_one, names)

    def _key(self, name: str) -> str:
        return "/".join([*self.address.split("/")[3:], name]).strip("/")

    def _name(self, key: str) -> str:
        return key.removeprefix(self._key("")).lstrip("/")

    def _ask(self, request: Callable[[ObjectStore], T], is_large: bool = False) -> T:
        """Make a request, and repeat it while the failure may pass."""
        store = _store("/".join(self.address.split("/")[:3]), is_large)
        from obstore import exceptions

        deadline = time.monotonic() + self.patience * lease_seconds()
        while True:
            try:
                return request(store)
            except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
                raise ConflictError(f"{self.address} was changed meanwhile.") from None
            except FileNotFoundError:
                raise
            except (exceptions.BaseError, OSError, ValueError) as error:
                status = re.search(r"status code: (\d+)", text := str(error))
                is_final = isinstance(error, ValueError) or "redirect" in text
                is_final |= status is not None and not status[1].startswith(_PASSING)
                if is_final or time.monotonic() > deadline:
                    raise UnreachableError(f"Can't use {self.address}: {_cause(text)}") from None
            time.sleep(0.5)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


def lease_seconds() -> float:
    """How long a lease lasts without renewal. Every other wait for the store is a share of it."""
    text = os.environ.get(SECONDS_VARIABLE) or "40"
    if not re.fullmatch(r"[1-9]\d*", text):
        raise ConfigError(f"{SECONDS_VARIABLE} must be a whole number above 0, not '{text}'.")
    return float(text)


def etag_of(version: UpdateVersion) -> str:
    return (version.get("e_tag") or "").strip('"')  # Only some of Azure's answers quote it.


def _version(e_tag: str | None, version: str | None) -> UpdateVersion:
    return {"e_tag": e_tag or "", "version": version} if version else {"e_tag": e_tag or ""}


def _cause(text: str) -> str:
    """The gist of obstore's error. The whole of it may quote the request, with its credentials."""
    text = text.partition("\n\nDebug source")[0]
    if "redirect" in text:
        return "the bucket is in another region. Set AWS_REGION."
    if status := re.search(r"status code: ((\d+)[\w ]*)", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        advice = " Check the credentials, and what they allow." * (status[2] in ("401", "403"))
        return f"the store answers {status[1]}{f' ({code[1]})' if code else ''}.{advice}"
    if host := re.search(r"Error performing [A-Z]+ \w+://(?:[^/@ ]*@)?([^/ ?]+)", text):
        return f"{host[1]} doesn't answer."
    return f"{text.splitlines()[0][:200]}."


@cache
def _store(bucket: str, is_large: bool) -> ObjectStore:
    stores = import_extra("obstore.store", "buckets")
    # Plain HTTP is used only if the user's endpoint says so.
    client: ClientConfig = {"allow_http": True, "timeout": "10min" if is_large else "20s"}
    retry: RetryConfig = {"max_retries": 4, "retry_timeout": timedelta(seconds=60)}
    has_keys = {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys()
    login = _aws_login() if bucket.startswith("s3:") and not has_keys else {}
    try:
        return stores.from_url(bucket, client_options=client, retry_config=retry, **login)
    except import_extra("obstore.exceptions", "buckets").BaseError as error:
        raise UnreachableError(f"Can't use {bucket}: {_cause(str(error))}") from None


@cache
def _aws_login() -> dict[str, object]:
    """Profiles, single sign-on and a machine's role, which boto3 knows and obstore mostly not."""
    provider = import_extra("obstore.auth.boto3", "buckets").Boto3CredentialProvider
    try:
        # boto3 renews credentials ten minutes before they expire, so ask it more often than that.
        return {"credential_provider": provider(ttl=timedelta(minutes=8))}
    except (ValueError, import_extra("botocore.exceptions", "buckets").BotoCoreError):
        raise UnreachableError(
            "No credentials for S3 were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE. For a public bucket, set AWS_SKIP_SIGNATURE=true."
        ) from None
