"""runner export --format hf: a folder that transformers' `from_pretrained` opens."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from runner.common.files.atomic import FORMAT, local_path, size_of, to_json
from runner.common.types import Json
from runner.display.board import settings_table
from runner.display.output import Output
from runner.domains.language.from_tables.prompts import PromptPreprocessing
from runner.domains.language.tasks.generative import Generative
from runner.errors import ConfigError, UserError
from runner.inference.export_formats import scratch_folder
from runner.inference.inputs import stored_preprocessing
from runner.inference.load import Trained, load
from runner.inference.reopen import Reopened
from runner.integrations.hf.saving import save_pretrained
from runner.tasks.decoders import NumberDecoder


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


def export_hf(
    opened: Reopened, output: Output, folder: str | Path | None, weights: str | None, adapter: bool
) -> dict[str, object]:
    path = local_path(folder or "model", "-o")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Give -o a new or empty folder.")
    config = opened.config.changed({"loader.pack": False, "trainer.device": "cpu"})
    trained = load(opened.run, config, weights)
    usage = usage_of(trained)
    with scratch_folder(path, opened.run) as scratch:
        made = scratch / "model"
        kept = opened.run.folder.pretrained
        saved = save_pretrained(trained.model, made, kept, adapter)
        if usage:
            (made / "runner.json").write_text(to_json({"format": FORMAT, **usage}) + "\n", "utf-8")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():  # It may be someone's working folder, so it stays.
            for file in made.iterdir():
                file.replace(path / file.name)
        else:
            made.replace(path)
    for note in trained.notes:
        output.note(note)
    opener = saved.opener.format(folder=repr(str(path)))
    lines = {
        "weights": trained.title,
        "holds": f"an adapter for {saved.base}" if saved.base else "the whole model",
        "open with": opener,
        **usage_lines(usage),
        "folder": f"{path} ({size_of(path) / 1e6:,.2f} MB)",
    }
    output.show(settings_table("Export", lines))
    return {
        "format": FORMAT,
        "model_format": "hf",
        "run": trained.run.record["id"],
        "dir": str(opened.run.folder.path),
        "weights": trained.weights,
        "step": trained.step,
        "base": saved.base,
        "open_with": opener,
        **usage,
        "output": str(path.absolute()),
    }
