"""Keeping values from the environment out of a sweep's folder."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, quote_plus

from runner.common.files import writing
from runner.errors import StoreError

_NAME_OF_SECRET = re.compile(r"(.*_)?(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET)_?KEY)")
_COMMONPLACE = re.compile(r".{,3}|[-+\d.eE]{,7}|true|false|auto|cuda", re.DOTALL)
"""Values that would be found all over a log."""
_SHORTEST_UNNAMED = 8
_CHUNK = 2**20


class Secrets:
    """The values of the variables that a config reads, and of those named like HF_TOKEN."""

    def __init__(self, names: Collection[str], environment: Mapping[str, str] = os.environ) -> None:
        self._shown: dict[bytes, bytes] = {}
        for name, value in environment.items():
            looks_secret = _NAME_OF_SECRET.fullmatch(name) and len(value) >= _SHORTEST_UNNAMED
            if (name in names or looks_secret) and not _COMMONPLACE.fullmatch(value):
                expression = os.fsencode(f"${{oc.env:{name}}}")
                self._shown |= dict.fromkeys(_spellings(value), expression)
        longest_first = sorted(self._shown, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def __bool__(self) -> bool:
        return bool(self._shown)

    def hide(self, text: str) -> str:
        return self.hide_bytes(text.encode(errors="backslashreplace")).decode(errors="replace")

    def hide_bytes(self, content: bytes) -> bytes:
        return self._pattern.sub(lambda found: self._shown[found[0]], content)

    def hide_in(self, file: Path) -> None:
        """For a file that another program wrote."""
        with suppress(OSError):
            if self and (hidden := self.hide_bytes(content := file.read_bytes())) != content:
                file.write_bytes(hidden)

    def settled(self, content: bytes) -> int:
        """How much of a stream can be written. The rest may turn out to begin a secret."""
        first = max(0, len(content) - max(map(len, self._shown), default=0))
        places = range(first, len(content))
        begun = (n for n in places if any(each.startswith(content[n:]) for each in self._shown))
        end = next(begun, len(content))
        spans = (found.span() for found in self._pattern.finditer(content))
        return next((start for start, stop in spans if start < end < stop), end)


def _spellings(value: str) -> set[bytes]:
    """As it is, and as it stands in a repr, in JSON and in a URL."""
    raw = os.fsencode(value)
    texts = [value, repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]]
    texts += [quote(raw), quote(raw, safe=""), quote_plus(raw)]
    return {os.fsencode(text) for text in texts} | {raw.strip() or raw}


class FilteredLog:
    """A private file for a process to print to, from which `copy` fills the log.

    It takes no thread, and unlike a pipe it never holds the process up.
    """

    def __init__(self, log: Path, secrets: Secrets) -> None:
        descriptor, name = tempfile.mkstemp(prefix="runner-", suffix=".log")
        self.path, self._source = Path(name), os.fdopen(descriptor, "rb", 0)
        self._log, self._secrets, self._held = log, secrets, b""

    def copy(self) -> bool:
        """Returns whether there was anything new."""
        if new := self._source.read(_CHUNK):
            content = self._held + new
            end = self._secrets.settled(content)
            self._write(content[:end])
            self._held = content[end:]
        return bool(new)

    def close(self) -> None:
        while self.copy():
            pass
        self._write(self._held)
        self._source.close()
        self.path.unlink(missing_ok=True)

    def _write(self, content: bytes) -> None:
        # A run reports a full disk itself.
        with suppress(OSError, StoreError), writing(self._log), self._log.open("ab") as file:
            file.write(self._secrets.hide_bytes(content))
