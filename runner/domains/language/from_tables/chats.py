"""A cell that holds a chat, in the forms that people publish them in."""

import ast
import json
from contextlib import suppress

from runner.data.frames.names import show
from runner.errors import DataError
from runner.integrations.hf.prompts import Chat

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def read_chat(cell: str) -> Chat:
    """With `role` and `content`, also from ShareGPT's `from` and `value`."""
    messages = _parsed(cell)
    if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
        raise DataError(f"{show(cell)} is not a chat, which is a list such as {_EXAMPLE}.")
    return list(map(_message, messages))


def _parsed(cell: str) -> object:
    # pandas writes a list into a CSV file as Python would print it.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return None


def _message(given: dict[str, object]) -> dict[str, object]:
    names = {"from": "role", "value": "content"}
    # Parquet gives every message the keys of all the others.
    message = {names.get(key, key): value for key, value in given.items() if value is not None}
    role, content = str(message.get("role", "")).strip().lower(), message.get("content")
    if (role := _ROLES.get(role, role)) not in _KNOWN:
        raise DataError(f"a message has the role {show(role)}. Use one of: {', '.join(_KNOWN)}.")
    if isinstance(content, list) and all(type(part) is dict and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str) and not (content is None and "tool_calls" in message):
        raise DataError(f"a message of the {role} has no text as its `content`.")
    return message | {"role": role, "content": content or ""}
