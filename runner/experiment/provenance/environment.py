"""Telling that a `${oc.env:...}` value has changed, without storing it.

The run holds an HMAC of each value. Its key stays in the user's cache, so nobody who is given the
run can test a guess, however short the value is.
"""

import hmac
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from tempfile import NamedTemporaryFile

from runner.common.files.paths import cache_folder
from runner.common.trees import dotted, is_within, lookup
from runner.config import Config
from runner.config.schema import GROUPS, SETTINGS
from runner.errors import warn
from runner.store.records import Environment

_UNCHECKED = ("run", "loggers", "launcher", "sweep")
"""The sections that have no bearing on the results."""


def keys_from_environment(config: Config) -> set[str]:
    """The keys whose values come from the environment, directly or through other keys."""
    direct = {dotted(path) for path, text in config.expressions.items() if "oc.env" in text}
    others = map(dotted, config.expressions) if direct else ()
    return direct | {key for key in others if config.follows(key, direct)}


def seal(config: Config) -> Environment | None:
    """An HMAC of each value from the environment. None without such values, or without a key."""
    if not (values := _values(config)) or (secret := user_secret()) is None:
        return None
    salt = secrets.token_hex(8)
    digests = {key: _digest(secret, salt, key, value) for key, value in values.items()}
    return Environment(salt=salt, check=_digest(secret, salt), digests=digests)


def changed_keys(
    config: Config, sealed: Environment | None, sections: Iterable[str] | None = None
) -> list[str]:
    """The keys whose values are not the ones that were sealed. Warns if that can't be told."""
    if sealed is None:
        return []
    values = {
        key: value
        for key, value in _values(config).items()
        if key in sealed["digests"] and (sections is None or is_within(key, *sections))
    }
    secret, salt = user_secret(), sealed["salt"]
    if secret and _digest(secret, salt) == sealed["check"]:
        return [k for k, v in values.items() if _digest(secret, salt, k, v) != sealed["digests"][k]]
    if values:
        warn(
            f"The environment gives {', '.join(values)}, unchecked: only the user and cache that "
            "trained the run can tell whether that is as in training."
        )
    return []


def _values(config: Config) -> dict[str, object]:
    """The values from the environment. A user's top-level key counts only where it is used."""
    keys, found = keys_from_environment(config), {}
    for path in config.expressions.keys() - config.in_folder:
        is_read = path[0] in (*SETTINGS, *GROUPS, "optimizers") and path[0] not in _UNCHECKED
        if is_read and dotted(path) in keys and path not in config.waiting:
            found[dotted(path)] = lookup(config.values, path)
    return dict(sorted(found.items()))


def _digest(secret: bytes, *parts: object) -> str:
    text = re.sub(r" at 0x[0-9a-f]+>", ">", repr(parts))  # An object from a resolver.
    return hmac.new(secret, text.encode(errors="backslashreplace"), "sha256").hexdigest()[:32]


def user_secret() -> bytes | None:
    """The user's key for digests, or None if the cache can't be written to."""
    path = cache_folder() / "environment.key"
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=path.parent, buffering=0) as new:  # For this user only.
                new.write(secrets.token_bytes(32))
                os.link(new.name, path)  # Of several trials that start at once, the first wins.
    with suppress(OSError):
        return secret if len(secret := path.read_bytes()) == 32 else None
    return None
