"""runner export --format hf: a folder that transformers' `from_pretrained` opens."""

from __future__ import annotations

from pathlib import Path

from runner.common.files import FORMAT, local_path, size_of, to_json
from runner.display.output import Output
from runner.display.tables import settings_table
from runner.errors import UserError
from runner.experiment.pretrained import pretrained_folder
from runner.inference.export_formats import scratch_folder
from runner.inference.hf_usage import usage_lines, usage_of
from runner.inference.load import load
from runner.inference.reopen import Reopened
from runner.integrations.hf.saving import save_pretrained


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
        kept = pretrained_folder(opened.run.folder)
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
