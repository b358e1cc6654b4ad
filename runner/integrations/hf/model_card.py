"""The README.md of an exported folder. It may be published, so it has no rows, paths or secrets."""

import re
from collections.abc import Mapping
from pathlib import Path

from runner.common.files.yaml_files import to_yaml
from runner.common.trees import flatten, is_within
from runner.display.board import Board
from runner.display.text import setting_text
from runner.inference.load import Trained
from runner.integrations.hf.export_checks import Opening
from runner.store.metrics import read_rows
from runner.version import __version__

_SETTINGS = (
    *("model.lora", "task", "optimizer", "scheduler", "data.max_length", "loader.batch_size"),
    *("trainer.epochs", "trainer.steps", "trainer.accumulate", "trainer.clip_norm", "seed"),
)


def model_card(
    trained: Trained,
    name: str,
    opening: Opening,
    preparer: str | None,
    task: str | None,
    is_adapter: bool,
    usage: Mapping[str, object],
) -> str:
    """`preparer` is the Auto class for the inputs, and `task` the hub's name for what it does."""
    code = f"import {opening.module}\n\nmodel = {opening.code(name)}"
    if preparer and opening.module == "transformers":
        code += f"\nprocessor = transformers.{preparer}.from_pretrained({name!r})"
    library = "peft" if is_adapter else "transformers"
    if opening.module == "sentence_transformers":
        library, task = "sentence-transformers", "sentence-similarity"
    metadata: dict[str, object] = {"library_name": library}
    metadata |= {"pipeline_tag": task} if task else {}
    values, origin = flatten(trained.opened.config.shown), ""
    base = str(values.get("model.name")).partition("@")[0]
    is_on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base) and not Path(base).exists()
    if is_on_hub and values.get("model.pretrained"):
        metadata, origin = metadata | {"base_model": base}, f" from `{base}`"
    # A setting that is text may be a path or a part of the data.
    shown = [
        [key.removesuffix("._target_"), setting_text(value)]
        for key, value in values.items()
        if is_within(key, *_SETTINGS)
        and (isinstance(value, int | float) or key.endswith("_target_"))
    ]
    metrics = {
        key: value
        for row in read_rows(trained.run.folder.metrics)
        for key, value in row.items()
        if row.get("step") == trained.step and key.startswith(("val/", "test/"))
    }
    parts = [
        f"---\n{to_yaml(metadata)}---\n\n# {name}\n",
        f"Trained{origin} with runner {__version__}. The weights: {trained.title}.\n",
        f"## Use\n\n```python\n{code}\n```\n",
    ]
    if usage:
        how = Board(["", "How"], list(usage.items()))
        parts.append(how.to_markdown(["runner.json has these too."]))
    if metrics:
        parts += ["## Results\n", Board(["Metric", "Value"], list(metrics.items())).to_markdown()]
    return "\n".join([*parts, "## Training\n", Board(["Setting", "Value"], shown).to_markdown()])
