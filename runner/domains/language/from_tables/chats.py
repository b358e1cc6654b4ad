"""Chats and tools in a table's cells, in the layouts of OpenAI, ShareGPT, Alpaca and trl."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from runner.common.trees import assign
from runner.common.types import Json
from runner.data.frames.arrow import Strings, from_strings
from runner.data.frames.frame import Frame, read_strings
from runner.data.frames.names import show
from runner.data.frames.sources.base import Source
from runner.errors import DataError
from runner.integrations.hf.chats import INSTRUCTING_ROLES, Chat, Conversation, Record

OPTIONS = "chat_template_kwargs"
CONTEXT = ("system", "tools", "history", OPTIONS)
"""What a row may have beside its prompt. Each is an option, and the default name of its column."""
_ROLES = (*INSTRUCTING_ROLES, "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
_KEY_ALIASES = {"from": "role", "value": "content", "train": "weight", "loss": "weight"}
_NOTHING = ("", "[]", "{}", "null")
_PRINTED = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[}\]])(\s+(?=['"{[]))?|array(?=\()|,\s*dtype=\w+"""
)
"""An item's end, with any gap before the next, or what NumPy prints around an array."""
_EXAMPLE_CHAT = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def context_column(key: str) -> str:
    """The name under which a frame holds a column of `CONTEXT`, which no file's column has."""
    return f" {key}"


def read_with_context(source: Source, names: Collection[str], context: Mapping[str, str]) -> Frame:
    """The columns `names`, and those of `context` that the file has, under `context_column`."""

    def own_columns() -> dict[str, list[str]]:
        found = {key: [source.match(name) or ""] for key, name in context.items()}
        if found.get("tools") == [""]:
            found["tools"] = [source.match("functions") or ""]
        if found.get(OPTIONS) == [""]:  # The reader makes a column of each key of an object.
            found[OPTIONS] = [n for n in source.names if n.startswith(f"{context[OPTIONS]}.")]
        return {key: own for key, own in found.items() if any(own)}

    known = [name for own in own_columns().values() for name in own]
    source.exact |= {*known, *context.values()} - set(names)
    frame = read_strings(source, [*names, *known])
    for key, own in own_columns().items():  # JSON Lines may have shown more keys by now.
        if late := [name for name in own if not isinstance(frame.columns.get(name), Strings)]:
            frame.columns |= read_strings(source, late).columns
        column = frame.strings(own[0])
        if own[0].startswith(f"{context[key]}."):
            column = _as_objects(frame, own, len(context[key]) + 1)
        elif key == "tools" and own[0] != source.match(context[key]):
            column = column.mapped(_functions_as_tools)
        elif own[0] == "history" and not any(c[:1] == "[" for c in column.values.to_pylist()):
            continue  # A patient's history, say.
        if key != "system":
            column = column.mapped(lambda cell: "" if cell.strip() in _NOTHING else cell)
        frame.columns[context_column(key)] = column
    return frame


def _as_objects(frame: Frame, names: list[str], prefix: int) -> Strings:
    """Columns such as `kwargs.enable_thinking`, as one column of JSON objects."""
    objects = []
    for cells in zip(*(frame.strings(name).tolist() for name in names), strict=True):
        whole: Record = {}
        for name, cell in zip(names, cells, strict=True):
            if cell:
                assign(whole, tuple(name[prefix:].split(".")), parsed(cell))
        objects.append(json.dumps(whole))
    return Strings.of(from_strings(objects), np.arange(len(frame)))


def _functions_as_tools(cell: str) -> str:
    tools = [{"type": "function", "function": each} for each in _objects(cell) or ()]
    return json.dumps(tools, ensure_ascii=False) if tools else cell


def parsed(value: Json) -> Json:
    """What a text holds as JSON, or as pandas prints a list or array. Otherwise, the value."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            python = _PRINTED.sub(lambda m: (m[1] or "") + ("," if m[2] else ""), value.strip())
            return json.loads(json.dumps(ast.literal_eval(python)))
    return value


def _objects(value: Json) -> list[Record] | None:
    """A list of objects, or one. The list and each object may be JSON text. None for all else."""
    items = list(map(parsed, whole)) if isinstance(whole := parsed(value), list) else [whole]
    objects = [each for each in items if isinstance(each, dict)]
    return objects if len(objects) == len(items) else None


def is_chat(cell: str) -> bool:
    """Whether a prompt or an answer is a list of messages, and not a text that holds some JSON."""
    if not cell.lstrip().startswith("[") or not ("role" in cell or "from" in cell):
        return False
    return any(
        _role(each) in (*_ROLES, *_ROLE_ALIASES)
        and each.keys() & {"content", "value", "tool_calls"}
        for each in _objects(cell) or ()
    )


def read_chat(cell: str) -> Chat:
    """A cell's messages, as chat templates take them."""
    if not (messages := _objects(cell)):
        raise DataError(f"{show(cell)} is not a chat, which is a list such as {_EXAMPLE_CHAT}.")
    return list(map(_message, messages))


def _role(message: Record) -> str:
    return str(message.get("role") or message.get("from") or "").strip().lower()


def _message(given: Record) -> Record:
    message = {_KEY_ALIASES.get(key, key): v for key, v in given.items() if v is not None}
    if (role := _ROLE_ALIASES.get(_role(given), _role(given))) not in _ROLES:
        raise DataError(f"a message has the role {show(role)}. Use one of: {', '.join(_ROLES)}.")
    content, older = message.get("content"), message.pop("function_call", None)
    calls = message.pop("tool_calls", None) or older
    if _role(given) in _CALLING_ROLES:
        thought, tag, rest = content.rpartition("</think>") if type(content) is str else ("",) * 3
        content, calls = thought + tag, rest or content or "?"
    if calls and (calls := _calls(calls)):
        message["tool_calls"] = calls
    if isinstance(content, list) and all(type(part) is dict and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content if isinstance(part, dict))
    elif isinstance(content, int | float) or (role == "tool" and isinstance(content, list | dict)):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str) and not (content is None and calls):
        raise DataError(f"a message of the {role} has no text, or more than text, in `content`.")
    if role == "assistant" and "weight" in message:
        if (weight := parsed(message["weight"])) not in (0, 1):
            raise DataError(f"a reply's `weight` must be 0 or 1, not {show(str(weight))}.")
        message["weight"] = weight
    return {**message, "role": role, "content": content or ""}


def _calls(given: Json) -> list[Json]:
    calls = _objects(given)
    functions = [each.get("function", each) for each in calls or ()]
    if calls is None or not all(isinstance(each, dict) and each.get("name") for each in functions):
        raise DataError(f"{show(str(given))} is not a tool call, with a `name` and `arguments`.")
    return [each if "function" in each else _as_call(each) for each in calls]


def _as_call(bare: Record) -> Record:
    arguments = bare.get("arguments", bare.get("parameters", {}))
    call: Record = {"type": "function", "function": {"name": bare["name"], "arguments": arguments}}
    return {"id": bare["id"], **call} if "id" in bare else call


def joined(prompt: Chat, answer: Chat) -> Chat:
    """A prompt, which is not learnt, and its answer. The answer may begin by repeating it."""
    if answer and answer[0]["role"] != "assistant":
        last, *said = ((m["role"], str(m["content"]).strip()) for m in (prompt[-1], *answer))
        if last in said:
            is_in_place = said[len(prompt) - 1 : len(prompt)] == [last]
            end = len(prompt) if is_in_place else said.index(last) + 1
            prompt, answer = max(prompt, answer[:end], key=len), answer[end:]
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt] + answer


def has_prompt(messages: Chat) -> bool:
    """Whether the user says anything, or in a chat without a user, anyone but the assistant."""
    asking = [each for each in messages if each["role"] == "user"]
    asking = asking or [each for each in messages if each["role"] != "assistant"]
    return any(str(each["content"]).strip() for each in asking)


def system_prompt(messages: Chat) -> str:
    return str(messages[0]["content"]) if messages[0]["role"] in INSTRUCTING_ROLES else ""


def read_history(cell: str) -> Chat:
    """A row's earlier turns, which are messages, or pairs of a prompt and an answer."""
    if is_chat(cell):
        return read_chat(cell)
    pairs, earlier = parsed(cell), list[Record]()
    for pair in pairs if isinstance(pairs, list) else [None]:
        if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
            raise _misfit("history", cell, "a list of [prompt, answer] pairs")
        earlier += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return earlier


def in_context(messages: Chat, cells: Mapping[str, str]) -> Conversation:
    """The messages with a row's system prompt, tools and variables for the template."""
    system, own = cells.get("system", ""), system_prompt(messages)
    if system and own and system.strip() != own.strip():
        raise DataError(
            "the chat's system message differs from the row's. Keep one, or set data.system=false."
        )
    if system and not own:
        rest = messages[1:] if messages[0]["role"] in INSTRUCTING_ROLES else messages
        messages = [{"role": "system", "content": system}, *rest]
    if (tools := _objects(cells.get("tools") or [])) is None:
        raise _misfit("tools", cells["tools"], "a list of tools' descriptions, in JSON")
    if not isinstance(options := parsed(cells.get(OPTIONS) or {}), dict):
        raise _misfit(OPTIONS, cells[OPTIONS], "a JSON object")
    return Conversation(messages, tools, options)


def _misfit(key: str, cell: str, wanted: str) -> DataError:
    fix = f"Correct it, or ignore the column with data.{key}=false."
    return DataError(f"{show(cell)} (data.{key}) is not {wanted}. {fix}")
