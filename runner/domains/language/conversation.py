"""runner chat: a conversation with a run's model, in the terminal or through a pipe."""

import importlib
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import torch

from runner.common.files.json_files import FORMAT
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, to_device
from runner.display.output import Output
from runner.display.text import printable
from runner.domains.language.generative import TextDecoder
from runner.domains.language.tasks import NextTokenDecoder
from runner.domains.language.tokens import TokenIds
from runner.errors import ConfigError
from runner.inference.load import Trained, load
from runner.inference.predict import Predictor
from runner.inference.reopen import Reopened

if TYPE_CHECKING:
    from runner.domains.language.from_tables.prompts import PromptPreprocessing

Message = dict[str, str]


def converse(
    opened: Reopened, system: str | None, output: Output, notes: Output
) -> dict[str, object]:
    """Reply to each line of stdin, and return what `--json` prints."""
    trained, said = load(opened), list[Message]()
    conversation = Conversation(trained, system, notes)
    trained.show_notes(notes)
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        # If later tokens have changed the start, the reply is shown again.
        new = text.removeprefix(shown) if text.startswith(shown) else f"\n{text}"
        output.console.file.write(printable(new))
        shown = text

    seed, device = rng.derive_seed(trained.config.settings.seed, "evaluate"), trained.device
    precision = autocast(trained.config.settings.trainer.precision, device)
    with rng.fork_rng(seed, device), torch.no_grad(), precision:
        for line in _lines(notes):
            if line == "/new":
                conversation.history.clear()
                continue
            shown = ""
            show(reply := conversation.reply(line, show if output.is_live else None))
            output.line("")
            conversation.decoder.finish()
            said += [{"role": "user", "content": line}, {"role": "assistant", "content": reply}]
    about = {"dir": str(opened.run.folder.path), "weights": trained.weights, "step": trained.step}
    return {"format": FORMAT, **about, "messages": said}


class Conversation:
    """A model that was trained with a chat template gets the history, and any other one line."""

    def __init__(self, trained: Trained, system: str | None, notes: Output) -> None:
        run, decoder = trained.run.folder.shown, trained.make_decoder()
        if not decoder.continues_prompts:
            fix = "For its outputs, use runner predict."
            if isinstance(decoder, NextTokenDecoder):
                fix = "Say how much to generate, as in task.generate.max_new_tokens=100."
            raise ConfigError(f"{run} has task={trained.task.targets}, and writes no text. {fix}")
        if trained.preprocessing is None or isinstance(trained.preprocessing, TokenIds):
            raise ConfigError(
                f"The data of {run} came as ids, so the run can't turn a text into tokens. Give "
                "runner predict a file of ids, or use runner export --format hf."
            )
        self.trained, self.decoder, self.notes = trained, decoder, notes
        self.reader = Predictor(trained).preprocessing
        self.remembers = bool(self.reader.usage().get("chat"))
        if system is not None and not self.remembers:
            raise ConfigError(f"{run} was trained without a chat template, which --system needs.")
        self.start = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[Message] = []

    def reply(self, line: str, stream: Callable[[str], None] | None) -> str:
        model, decoder = self.trained.model, self.decoder
        earlier = self.history if self.remembers else []
        self.history = [*earlier, {"role": "user", "content": line}]
        if isinstance(decoder, TextDecoder) and hasattr(self.reader, "prompt_ids"):
            result = decoder.task.generator(model, [self._prompt()], stream)
        else:
            [batch] = self.reader.inputs_from_rows([{"prompt": line}], 1, are_prompts=True)
            result = decoder.run_model(model, to_device(batch.values, self.trained.device))
        reply = str(decoder.columns(decoder.values(result), result)["prediction"][0])
        self.history.append({"role": "assistant", "content": reply})
        return reply

    def _prompt(self) -> list[int]:
        """The prompt's ids. Whole turns are forgotten before any text is cut."""
        reader = cast("PromptPreprocessing", self.reader)
        room = reader.wording.room_for_prompt(reader.longest_answer)
        while len(ids := reader.prompt_ids([*self.start, *self.history])) >= room:
            lost = "oldest turn" if len(self.history) > 1 else "middle"
            self.notes.warn(f"The prompt is over {room:,} tokens long, so it loses its {lost}.")
            if len(self.history) == 1:
                break
            del self.history[:2]
        return ids


def _lines(notes: Output) -> Iterator[str]:
    """The lines of stdin that aren't empty, cleaned as a table's cells are."""
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and a history.
        notes.line("Type a message. /new starts again, and Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip("\ufeff \t\r"):
                yield unicodedata.normalize("NFC", line)
