"""Recognising secrets, and keeping them out of messages and files."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"

# These patterns match a key's last words, as `_words` gives them.
_CERTAIN_NAME = re.compile(
    r"(?:.*(?:passw(?:or)?d|passphrase|apikey|authorization)"
    r"|(?:.*_)?(?:(?:db|user|admin|root|smtp|sql|ftp|proxy|login)_(?:pass|pwd?)"
    r"|(?:api|access|secret|private|auth|account|license|subscription|signing|wandb|openai)_?key"
    r"|(?:api|access|auth|bearer|refresh|hf|hub|github|gitlab|slack|sas)_?token"
    r"|(?:api|app|client|webhook|jwt)_?secret))(?:_\d+)?"
)
_POSSIBLE_NAME = re.compile(r"(?:.*_)?(?:token|secret|credentials?|auth|key|pwd|pass|pat)(?:_\d+)?")
_SPECIAL_TOKEN_NAME = re.compile(
    r"(?:.*_)?(?:pad|padding|[bes]os|eot|eod|unk|unknown|oov|cls|sep|mask|blank|start|end|stop"
    r"|special|image|placeholder)_token"
)
_RECORD_KEY_NAME = re.compile(
    r"(?:.*_)?(?:cache|hash|object|s3|partition|primary|public|run|row)_key"
)
_SECRET_VARIABLE_NAME = re.compile(
    r".*(?:token|secret|passw(?:or)?d|passphrase|apikey|credentials?|_(?:key|pwd?|pass|pat|auth))"
    r"(?:_(?!file|path|dir|name|url|ur[il]|type|sock)\w+)?"
)

_COMMONPLACE = re.compile(r".{,3}|[-+\d.eE]{,7}|true|false|auto|cuda", re.DOTALL)
"""Values that would be found all over a log."""
_NO_SECRET = re.compile(
    r"(?i:none|null|true|false|auto|empty|dummy|text|numeric|categorical|date|your.*|x*|[*?.]*)"
    r"|<.*>|\{.*\}|\$.*|[A-Z]+(?:_[A-Z]+)+|(?:~|\.*)/[\w./-]*\.\w+|\S*\.(?:pem|key|json|txt|ya?ml)"
)
"""A placeholder, a column's type, or the name of the variable or file that has the secret."""
_NAME = re.compile(r"(?!hf_)[A-Z]?[a-z_ ]{,19}|\[.*\]|\d+")
_RANDOM = re.compile(r"(?=[A-Za-z\d]*(?:\d|[a-z][A-Z]|[A-Z]{2}[a-z]))(?=\d*[A-Za-z])[A-Za-z\d]{8}")
_LONG_AND_RANDOM = re.compile(r"[\w-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}[\w=-]*")
_VALUE = r"(?!\$\{|\*\*\*|[<{])"
_SECRET_IN_TEXT = re.compile(
    # Each alternative has one group, which is the secret.
    rf"://[^\s/:@]{{,256}}:{_VALUE}(?!\d+[/?])([^\s/'\"]{{1,512}})@"
    r"|https?://((?=[A-Za-z_-]*\d)[\w-]{16,512})(?::[\w-]*)?@"
    r"|(?i:[?&][\w-]{,40}(?:token|secret|passw(?:or)?d|pwd|api[_-]?key|signature)=|[?&]sig=)"
    rf"{_VALUE}([^\s&#'\"<>)]{{4,}})"
    r"|[?&]key=([\w-]{20,})(?![\w./-])"
    rf"|(?i:[; ](?:password|pwd|accountkey))={_VALUE}([^\s;,'\")]{{4,}})"
    r"|\bBearer ((?=[A-Za-z._-]*\d)[\w.~+/=-]{8,})"
    r"|\b((?:hf|gh[pousr])_[A-Za-z\d]{30,}|(?:github_pat_|glpat-|xox[abp]-)[\w-]{20,}"
    r"|sk-(?=[A-Za-z_-]*\d)[\w-]{32,})".encode()
)


@lru_cache(4096)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")


def is_credential(key: str) -> bool:
    """Whether a setting's name is that of a credential. `is_secret` looks at its value too."""
    words = _words(key)
    if words.endswith("_key") and not key.endswith(".key"):  # Such as sort_key.
        return bool(_CERTAIN_NAME.fullmatch(words))
    is_named = _CERTAIN_NAME.fullmatch(words) or _POSSIBLE_NAME.fullmatch(words)
    return bool(is_named) and not _SPECIAL_TOKEN_NAME.fullmatch(words)


def is_secret(key: str, value: object) -> bool:
    """Whether a setting's value is a credential, or has one in it, as a URL may."""
    if not isinstance(value, str | int) or isinstance(value, bool):
        return False
    return _is_secret_text(key, str(value))


@lru_cache(4096)  # A run checks its whole config each time that it learns a fact.
def _is_secret_text(key: str, value: str) -> bool:
    if _SECRET_IN_TEXT.search(text := value.encode(errors="replace")):
        return True
    if _NO_SECRET.fullmatch(value) or b"${" in text:
        return False
    if _CERTAIN_NAME.fullmatch(words := _words(key)):
        return len(text) >= 4
    # A dict has a key too, and a text has tokens. Only the value tells them from credentials.
    if words.rpartition("_")[2] == "key":
        return not _RECORD_KEY_NAME.fullmatch(words) and bool(_LONG_AND_RANDOM.fullmatch(value))
    if key.rpartition(".")[2].lower() in ("token", "secret"):
        return len(text) >= 8 and not _NAME.fullmatch(value)
    return is_credential(key) and bool(_RANDOM.search(value))


def hide(text: str, variables: Collection[str] = ()) -> str:
    """The text without secrets, and without the values of these environment variables."""
    return _secrets_of(frozenset(variables), tuple(os.environ.items())).hide(text)


@lru_cache(4)  # Each printed line passes through `hide`.
def _secrets_of(names: frozenset[str], environment: tuple[tuple[str, str], ...]) -> "Secrets":
    return Secrets(names, dict(environment))


def hide_in_command(words: Sequence[str]) -> list[str]:
    """A script's arguments without the secrets in `--token X` and `--token=X`."""
    shown, secrets = [], Secrets(())
    for before, word in zip(["", *words], words, strict=False):
        key, _, value = word.partition("=")
        if is_secret(key.lstrip("-"), value):
            word = f"{key}={HIDDEN}"
        elif before.startswith("-") and "=" not in before and is_secret(before.lstrip("-"), word):
            word = word if word.startswith("-") else HIDDEN
        shown.append(secrets.hide(word))
    return shown


class Secrets:
    """Hides the values of some environment variables, and of those named like HF_TOKEN.

    It also hides `values`, and what is a secret by its form, such as the password in a URL.
    """

    def __init__(
        self,
        names: Collection[str],
        environment: Mapping[str, str] = os.environ,
        values: Iterable[str] = (),
    ) -> None:
        self._shown = {each: HIDDEN.encode() for value in values for each in _spellings(value)}
        for name, value in environment.items():
            if (name in names or _holds_secret(name, value)) and not _COMMONPLACE.fullmatch(value):
                expression = os.fsencode(f"${{oc.env:{name}}}")
                self._shown |= dict.fromkeys(_spellings(value), expression)
            for found in _SECRET_IN_TEXT.finditer(os.fsencode(value)) if "://" in value else ():
                if len(part := unquote(found[found.lastindex or 0])) >= 8:
                    self._shown = dict.fromkeys(_spellings(part), HIDDEN.encode()) | self._shown
        longest_first = sorted(self._shown, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def __bool__(self) -> bool:
        """Whether the environment has anything to hide."""
        return bool(self._shown)

    def hide(self, text: str) -> str:
        return self.hide_bytes(text.encode(errors="backslashreplace")).decode(errors="replace")

    def hide_bytes(self, content: bytes) -> bytes:
        content = self._pattern.sub(lambda found: self._shown[found[0]], content)
        return _SECRET_IN_TEXT.sub(_masked, content)

    def hide_in(self, file: Path) -> None:
        """Rewrite a file that another program wrote, without its secrets."""
        with suppress(OSError):
            if (hidden := self.hide_bytes(content := file.read_bytes())) != content:
                file.write_bytes(hidden)

    def settled(self, content: bytes) -> int:
        """How much of a stream can be written. The rest may turn out to begin a secret."""
        line = max(content.rfind(b"\n") + 1, content.rfind(b"\r") + 1, len(content) - 2**16)
        places = range(max(0, len(content) - max(map(len, self._shown), default=0)), line)
        begun = (n for n in places if any(each.startswith(content[n:]) for each in self._shown))
        end = next(begun, line)
        spans = (found.span() for found in self._pattern.finditer(content))
        return next((start for start, stop in spans if start < end < stop), end)


def _masked(found: re.Match[bytes]) -> bytes:
    start, end = (place - found.start() for place in found.span(found.lastindex or 0))
    return found[0][:start] + HIDDEN.encode() + found[0][end:]


def _holds_secret(name: str, value: str) -> bool:
    """Whether to hide a variable's value. Hiding a short word would garble other text."""
    words = _words(name)
    if not _SECRET_VARIABLE_NAME.fullmatch(words) or _SPECIAL_TOKEN_NAME.fullmatch(words):
        return False
    is_word = len(value) < 8 and (value.isalpha() or value.isdecimal())
    return not (is_word or (value.startswith("/") and os.path.exists(value)))  # noqa: PTH110


def _spellings(value: str) -> set[bytes]:
    """The value itself, and as it is spelt in a repr, in JSON and in a URL."""
    raw = os.fsencode(value)
    texts = [value, repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]]
    texts += [quote(raw), quote(raw, safe=""), quote_plus(raw)]
    return {os.fsencode(text) for text in texts} | {raw.strip() or raw}
