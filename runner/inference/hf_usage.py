"""What it takes to get runner's predictions from a folder that transformers opens."""

from contextlib import suppress
from typing import TypedDict

from runner.common.types import Json
from runner.data.table.prompts import PromptPreprocessing
from runner.errors import ConfigError
from runner.inference.inputs import stored_preprocessing
from runner.inference.load import Trained
from runner.tasks.decoders import NumberDecoder
from runner.tasks.generative import Generative


class Usage(TypedDict, total=False):
    """The weights say none of this, and without it they give other results with no error."""

    prompt: str
    """With a column's name in braces where its cell goes."""
    chat: bool
    """Whether the chat template is applied."""
    generate: dict[str, object]
    output_is: str
    constants: dict[str, Json]
    """The values that `output_is` names."""


def usage_of(trained: Trained) -> Usage:
    usage, task = Usage(), trained.task
    if isinstance(task, Generative):
        if isinstance(reader := stored_preprocessing(trained), PromptPreprocessing):
            usage["chat"] = bool(reader.wording.chat)
            if reader.wording.prompt:
                usage["prompt"] = reader.wording.pattern
        if getattr(trained.model, "generation_config", None):
            with suppress(ConfigError):  # A model of one's own may come without a tokenizer.
                usage["generate"] = task.generator.arguments(trained.model)
    elif isinstance(decoder := task.make_decoder(trained.inputs["classes"]), NumberDecoder):
        usage["output_is"], usage["constants"] = decoder.output_is, decoder.constants(False)
    return usage


def usage_lines(usage: Usage) -> dict[str, str]:
    lines = {}
    if "prompt" in usage:
        lines["prompt"] = repr(usage["prompt"]) + ", as the user's message" * usage["chat"]
    if usage.get("chat"):
        lines["tokenize with"] = "apply_chat_template(messages, add_generation_prompt=True)"
    if "generate" in usage:
        lines["generate with"] = ", ".join(f"{k}={v!r}" for k, v in usage["generate"].items())
    if "output_is" in usage:
        values = (f"{name}: {value}" for name, value in usage["constants"].items())
        lines["gives"] = "\n".join([usage["output_is"], *values])
    return lines
