"""A chat as its template writes it: where the assistant's replies are, and what is left out.

A template may write a reply differently once another follows, so the renderings of a chat's
beginnings needn't be beginnings of its text. The chat is therefore rendered again with a mark at
each end of every text. A reply's edges are measured from the nearest mark, by rendering only the
few messages around it, which keeps the time linear in the turns.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import chain, count
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from runner.common.types import Json
from runner.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Record: TypeAlias = dict[str, Json]
Chat: TypeAlias = list[Record]
"""Messages, each with `role` and `content`. A reply whose `weight` is 0 is not learnt."""
Span: TypeAlias = tuple[int, int]
INSTRUCTING_ROLES = ("system", "developer")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FIXED_DAY = date(2024, 7, 26)
"""The date for chat templates that insert today's, which would change the data overnight."""
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{code}', '{_FIXED_DAY:%{code}}')" for code in "aAbBdHIjmMpSyY")
    + "|replace('%-d', '26')|replace('%-m', '7') }}{% endmacro %}\n"
)
"""Goes before a template, since transformers passes no function to one."""
_SWITCH = r"[<\[]/?\|?(?:think|THINK|tool_response|channel)\w*\|?[>\]]|/(?:no_?)?think\b"
"""Words that templates look for at the ends of a text, so that marks must go inside them."""
_OPENING, _CLOSING = re.compile(rf"(?:\s|{_SWITCH})*"), re.compile(rf"(?:{_SWITCH})$")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_END_TAG = re.compile(rf"(?:{_TAG.pattern})\s*$")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_UNCLEAR = "the chat template rewrites or reorders the messages, so the replies can't be found."
_QUESTION: Record = {"role": "user", "content": "?"}
_ARGUMENTS: Record = {"key0": "value0"}


@dataclass(frozen=True)
class Conversation:
    messages: Chat
    tools: list[Record] = field(default_factory=list)
    options: Record = field(default_factory=dict)
    """Further variables of the template, such as `enable_thinking`."""


class Written(NamedTuple):
    text: str
    replies: list[Span]
    """Where the replies that are learnt are in `text`."""
    dropped: list[str]
    """What the template leaves out, in words."""


def calls_of(message: Record) -> list[Record]:
    return cast(list[Record], message.get("tool_calls") or [])


def function_of(call: Record) -> Record:
    """The part of a call, or of a tool, that has its `name`."""
    return cast(Record, call.get("function", call))


def without_end_tag(reply: str) -> str:
    return _END_TAG.sub("", reply)


def _core(text: str) -> Span:
    """The text without the spacing and the switches at its ends."""
    opening, end = _OPENING.match(text), len(text.rstrip())
    while closing := _CLOSING.search(text, max(0, end - 30), end):
        end = len(text[: closing.start()].rstrip())
    return opening.end() if opening else 0, end


def _with_function(call: Record, **changes: Json) -> Record:
    changed = function_of(call) | changes
    return call | {"function": changed} if "function" in call else changed


def _with_ids(messages: Chat) -> Iterator[Record]:
    """Number the calls, as Mistral wants them. A result finds its call by id, name or order."""
    ids, waiting = (f"call{number:05}" for number in count(1)), dict[str, Record]()
    for message in messages:
        if calls := calls_of(message):
            waiting = {next(ids): call for call in calls}
            yield message | {"tool_calls": [call | {"id": new} for new, call in waiting.items()]}
        elif message["role"] == "tool" and waiting:
            old, name = message.get("tool_call_id", ""), message.get("name")
            by_id = [new for new, call in waiting.items() if call.get("id") == old]
            by_name = [new for new, call in waiting.items() if function_of(call)["name"] == name]
            own = [*by_id, *by_name, *waiting][0]
            waiting = {new: call for new, call in waiting.items() if new != own} or waiting
            yield message | {"tool_call_id": own}
        else:
            yield message


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer

    def write(self, chat: Conversation, for_reply: bool = False, trims: bool = False) -> Written:
        """The chat's text. With `for_reply` it asks for the next reply, and nothing is learnt.

        A reply includes the line break after its end token, as in templates that mark replies
        themselves. With `trims`, a past reply that the template has rewritten doesn't.
        """
        chat = self._adapted(chat)
        text = self.render(chat, for_reply)
        # A template may compare the system prompt, or a tool's name, with words of its own.
        for spared in ((), INSTRUCTING_ROLES, (*INSTRUCTING_ROLES, "name")):
            marked = _MarkedChat(self.render, chat, text, for_reply, spared)
            if marked.mark.sub("", marked.text) == text:
                dropped = marked.dropped()
                if any(map(calls_of, chat.messages)) and self._drops_arguments:
                    dropped.append("the arguments of a tool call")
                return Written(text, [] if for_reply else marked.replies(trims), dropped)
        if for_reply:
            return Written(text, [], [])
        raise DataError(_UNCLEAR)

    def render(self, chat: Conversation, for_reply: bool = False) -> str:
        fixed = {"tokenize": False, "add_generation_prompt": for_reply}
        given = {"tools": chat.tools or None} | chat.options | fixed
        try:
            source = self.tokenizer.get_chat_template(None, chat.tools or None)
            given["chat_template"] = _FIXED_CLOCK + source if "strftime_now" in source else source
            text = self.tokenizer.apply_chat_template(chat.messages, **given)
        except Exception as error:  # A template may raise anything, for roles out of turn, say.
            raise DataError(f"the chat template refuses this chat: {error}") from None
        return str(text)

    @cached_property
    def closes_replies(self) -> bool:
        """Whether anything follows a reply, from which a model can learn to stop."""
        return not self._probe({"role": "assistant", "content": "R0"}).rstrip().endswith("R0")

    def _probe(self, *messages: Record, tool: Record | None = None) -> str:
        return self._text_if_taken(Conversation([_QUESTION, *messages], [tool] if tool else []))

    def _text_if_taken(self, chat: Conversation) -> str:
        with suppress(DataError):
            return self.render(chat)
        return ""

    @cached_property
    def _written_calls(self) -> tuple[str, ...]:
        """A chat with a call, whose arguments are given as an object, and as JSON text."""
        call: Record = {"id": "call00001", "type": "function", "function": {"name": "Tool0"}}
        calls = (_with_function(call, arguments=a) for a in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        return tuple(
            self._probe({"role": "assistant", "content": "", "tool_calls": [c]}) for c in calls
        )

    @cached_property
    def _drops_arguments(self) -> bool:
        both = "".join(self._written_calls)
        return "Tool0" in both and "value0" not in both

    @cached_property
    def _argument_types(self) -> tuple[type, ...]:
        """Whether the template takes a call's arguments as an object, as JSON text, or either."""
        as_object, as_text = self._written_calls
        if as_object and as_object == as_text:
            return dict, str
        is_garbled = "value0" not in as_object or repr(_ARGUMENTS) in as_object
        return (str,) if is_garbled and "value0" in as_text else (dict,)

    @cached_property
    def _takes_bare_tools(self) -> bool:
        schema: Record = {"type": "object", "properties": {}}
        tool: Record = {"name": "Tool0", "description": "?", "parameters": schema}
        return "Tool0" in self._probe(tool=tool)

    def _adapted(self, chat: Conversation) -> Conversation:
        """The chat with its tools, arguments and ids in a form that the template writes rightly."""
        tools, messages = chat.tools, list(chat.messages)
        if any("name" in tool for tool in tools) and not self._takes_bare_tools:
            tools = [{"type": "function", "function": function_of(tool)} for tool in tools]
        for number, message in enumerate(messages):
            if calls := calls_of(message):
                messages[number] = message | {"tool_calls": list(map(self._adapted_call, calls))}
        chat = replace(chat, messages=messages, tools=tools)
        if not (calls := [call for message in messages for call in calls_of(message)]):
            return chat
        numbered = replace(chat, messages=list(_with_ids(messages)))
        # A template that doesn't write the ids may still need them, to name each result's tool.
        if not any("id" in c for c in calls) and "call00001" not in self._text_if_taken(numbered):
            return numbered
        return chat if self._text_if_taken(chat) else numbered

    def _adapted_call(self, call: Record) -> Record:
        given = function_of(call).get("arguments", {})
        if isinstance(given, self._argument_types):
            return _with_function(call, arguments=given)
        if not isinstance(given, str):
            return _with_function(call, arguments=json.dumps(given, ensure_ascii=False))
        try:
            return _with_function(call, arguments=json.loads(given.strip() or "{}", strict=False))
        except (ValueError, RecursionError):
            raise DataError("the `arguments` of a tool call are not valid JSON.") from None


class _MarkedChat:
    """A chat with numbers around its texts, but for those of the `spared` roles, and its text."""

    def __init__(
        self,
        render: Callable[[Conversation, bool], str],
        chat: Conversation,
        text: str,
        for_reply: bool,
        spared: tuple[str, ...],
    ) -> None:
        self._render, self._spared = render, spared
        self._stem = "90817263"  # Digits survive a template's filters, such as upper and tojson.
        while self._stem in text:
            self._stem += "0"
        self.mark = re.compile(rf"{self._stem}\d{{8}}")
        self._width = len(self._stem) + 8
        self._marks: dict[object, str] = {}
        self._meanings: dict[str, str] = {}
        self._messages: Chat = []
        self._own: list[list[str]] = []
        """Each message's marks."""
        tools = [self._named(tool, "the tools", []) for tool in chat.tools[:1]]
        for message in chat.messages:
            self._add(message)
        self._anchors = {
            mark
            for message, marks in zip(self._messages, self._own, strict=True)
            if message["role"] not in INSTRUCTING_ROLES
            for mark in marks
        }
        self._chat = Conversation(self._messages, tools + chat.tools[1:], chat.options)
        self.text = render(self._chat, for_reply)
        self._places: dict[str, list[int]] = defaultdict(list)
        for found in self.mark.finditer(self.text):
            self._places[found[0]].append(found.end())

    def _new_mark(self, meaning: str, own: list[str], key: object = None) -> str:
        number = len(self._marks)
        mark = self._marks.setdefault(key or number, f"{self._stem}{number:08}")
        self._meanings[mark] = meaning
        own.append(mark)
        return mark

    def _named(self, call: Record, meaning: str, own: list[str]) -> Record:
        name = function_of(call).get("name")
        if "name" in self._spared or not isinstance(name, str):
            return call
        return _with_function(call, name=name + self._new_mark(meaning, own))

    def _add(self, message: Record) -> None:
        role, calls, own = message["role"], calls_of(message), list[str]()
        marked = dict(message)
        # Some templates find the last question by comparing messages, so equal ones stay equal.
        opens_turn = not self._messages or self._messages[-1]["role"] not in ("user", "tool")
        keys = [key for key in _REASONING_KEYS if isinstance(message.get(key), str)][:1]
        for key in (*keys, "content"):
            text = str(message[key])
            start, end = _core(text)
            if start >= end or role in self._spared:
                continue
            whole = "the text beside a tool call" if calls else f"a message of the {role}"
            whole = whole if key == "content" else "the reasoning"
            opening = "the reasoning" if "</think>" in text[start:] else whole
            is_question = opens_turn and role == "user"
            first = self._new_mark(opening, own, is_question and (0, text))
            last = self._new_mark(whole, own, is_question and (1, text))
            marked[key] = f"{text[:start]}{first}{text[start:end]}{last}{text[end:]}"
        if calls:
            marked["tool_calls"] = [self._named(call, "a tool call", own) for call in calls]
        self._messages.append(marked)
        self._own.append(own)

    def _turns(self) -> Iterator[tuple[int, Chat]]:
        """Each reply's number, and the few messages before it that make a valid chat with it."""
        messages, recent = self._messages, 0
        opening = messages[:1] if messages[0]["role"] in INSTRUCTING_ROLES else []
        question: Chat = []
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                yield number, [*opening, *question, *messages[max(recent, len(opening)) : number]]
                if self._own[number] and (question or messages[len(opening)]["role"] != "user"):
                    recent = number
            elif message["role"] == "user" and self._own[number]:
                question, recent = [message], number + 1

    def _text_of(self, messages: Chat, for_reply: bool = False) -> str:
        return self._render(replace(self._chat, messages=messages), for_reply)

    def dropped(self) -> list[str]:
        missing = {mark for mark in self._meanings if mark not in self._places}
        for number, before in self._turns():
            own = set(self._own[number])
            # Models are meant to see past replies without their reasoning.
            if own & missing and not own <= missing:
                as_last = self._text_of([*(before or [_QUESTION]), self._messages[number]])
                missing -= own.intersection(self.mark.findall(as_last))
        return list(dict.fromkeys(self._meanings[mark] for mark in sorted(missing)))

    def replies(self, trims: bool) -> list[Span]:
        """The replies that are learnt, in the text without marks."""
        spans: list[Span] = []
        floor = 0
        for number, before in self._turns():
            own = [self._places[mark][0] for mark in self._own[number] if mark in self._places]
            if not own and (self._own[number] or not number):
                continue  # The template leaves it out, or it is an empty greeting.
            found = self._reply(number, before, sorted(own), floor, trims)
            if any(self._own[number : number + 2]):  # Empty messages are measured from earlier.
                floor = found[0][0]
            spans += found if self._messages[number].get("weight", 1) else []
        places = sorted(chain(*self._places.values()))
        edges = [at - self._width * bisect_right(places, at) for at in chain(*spans)]
        if edges != sorted(edges):
            raise DataError(_UNCLEAR)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _reply(
        self, number: int, before: Chat, own: list[int], floor: int, trims: bool
    ) -> list[Span]:
        """One reply's spans. `own` are the places of its marks."""
        message = self._messages[number]
        if before:
            asked = self._text_of(before, for_reply=True)
            start = self._follow(asked, floor)
        else:  # A template can't write an empty chat.
            before, asked, start = [_QUESTION], "", own[0] - self._width
        is_whole = len(before) + 1 == len(self._messages) == number + 1
        answered = self.text if is_whole else self._text_of([*before, message])
        alike = commonprefix([asked[:-200:-1], answered[:-200:-1]])[::-1]  # noqa: RUF071
        if len(tags := list(_TAG.finditer(alike))) > 1:  # The template always asks for a reply.
            answered = answered.removesuffix(alike[tags[1].start() :])
        end = max(start, self._follow(answered, floor))
        if asked and answered != asked + self.text[start:end]:
            # The template has rewritten the reply, which may end with another token.
            end = start + len(self.text[start:end].rstrip()) if trims else end
            is_open = not _END_TAG.search(self.text, start, end)
            if is_open and _END_TAG.search(answered) and (tag := _TAG.match(self.text, end)):
                end = tag.end()
        if set(self.mark.findall(self.text, start, end)) <= set(self._own[number]):
            return [(start, end)]
        if calls_of(message):  # Some templates put the results between the calls and the text.
            called = self._follow(self._text_of([*before, message | {"content": ""}]), floor)
            if later := own[bisect_right(own, called) :]:
                return [(start, called), (later[0] - self._width, end)]
        raise DataError(_UNCLEAR)

    def _follow(self, part: str, floor: int) -> int:
        """How far the text agrees with `part`, the rendering of a few messages.

        They are compared from the last mark of `part` that the text has after `floor`.
        """
        start, rest = 0, part
        for mark in reversed(self.mark.findall(part)):
            places = self._places.get(mark, []) if mark in self._anchors else []
            if (index := bisect_right(places, floor)) < len(places):
                start, rest = places[index], part.partition(mark)[2]
                break
        if self.text.startswith(rest, start):
            return start + len(rest)
        end = start
        for piece in _PIECE.findall(rest):  # By whole tags, since <think> begins as <tool> does.
            if not self.text.startswith(piece, end):
                break
            end += len(piece)
        return end
