"""Opening what earlier releases stored. A run or a sweep keeps the defaults that it began with."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

from runner.common import plugins
from runner.common.files.yaml_files import read_yaml
from runner.common.findings import ALL
from runner.common.trees import ABSENT, Tree, assign, is_within, lookup, subtree
from runner.store.records import RunRecord, Runtime

DEFAULTS = 3
"""The edition of the built-in defaults. run.json and sweep.json record it."""


class OldDefault(NamedTuple):
    until: int
    """The last edition that had it."""
    key: str
    value: object
    target: str | None = None
    """The `_target_` whose argument it is."""


_TABLE = "runner.domains.tables.reader.load_table"
_GPT = "runner.domains.language.gpt.GPT"
_OLD_DEFAULTS = (
    OldDefault(1, "loader.shard", "never"),
    OldDefault(1, "hooks.baselines", {"linear": False, "boosted": False}),
    OldDefault(1, "data.clip", False, _TABLE),
    OldDefault(1, "data.revision", 1, _TABLE),
    OldDefault(1, "model.positions", "learned", _GPT),
    OldDefault(1, "model.qk_norm", False, _GPT),
    OldDefault(1, "model.activation", "gelu", _GPT),
    OldDefault(1, "model.zero_init", False, _GPT),
    OldDefault(1, "model.tie_head", True, _GPT),
    OldDefault(2, "allow", [ALL]),
    OldDefault(2, "split.copies", "apart"),
    OldDefault(2, "data.revision", 2, _TABLE),
    OldDefault(2, "data.rare_positive", False, _TABLE),
    OldDefault(2, "data.scale", False, "runner.data.arrays.load_arrays"),
)
"""Oldest first. A key's first value is also what leaving it out meant."""

MOVED = {
    "runner.data.conll": "runner.domains.language.conll",
    "runner.data.images": "runner.domains.vision.images",
    "runner.data.mnist": "runner.domains.vision.mnist",
    "runner.data.strips": "runner.domains.vision.strips",
    "runner.data.table": "runner.domains.tables.reader",
    "runner.data.table.prompts": "runner.domains.language.from_tables.prompts",
    "runner.data.table.tokens": "runner.domains.language.from_tables.tokens",
    "runner.data.text": "runner.domains.language.text",
    "runner.data.tokenised_text": "runner.domains.language.tokenised_text",
    "runner.data.tokens": "runner.domains.language.tokens",
    "runner.engine.muon.MuonWithAdamW": "runner.optim.muon.MuonWithAdamW",
    "runner.engine.muon_fp32.Float32Muon": "runner.optim.muon.Float32Muon",
    "runner.engine.schedulers": "runner.optim.schedulers",
    "runner.engine.soap": "runner.optim.soap",
    "runner.hooks.loggers.MLflow": "runner.integrations.trackers.mlflow.MLflow",
    "runner.hooks.loggers.TensorBoard": "runner.integrations.trackers.tensorboard.TensorBoard",
    "runner.hooks.loggers.WandB": "runner.integrations.trackers.wandb.WandB",
    "runner.models.cnn": "runner.domains.vision.models.cnn",
    "runner.models.gpt": "runner.domains.language.gpt",
    "runner.models.hf": "runner.integrations.hf.model",
    "runner.models.hf.load_classifier": "runner.integrations.hf.model.load_model",
    "runner.models.resnet": "runner.domains.vision.models.resnet",
    "runner.models.strip_readers": "runner.domains.vision.models.strip_readers",
    "runner.models.tabular": "runner.domains.tables.model",
}
"""The modules and objects that a release's files may name, and where each is now."""
PREPROCESSING_BY_KIND = {
    "arrays": "runner.data.arrays.ArrayPreprocessing",
    "scaled_arrays": "runner.data.bundled.ScaledArrays",
    "images": "runner.domains.vision.images.ImagePreprocessing",
    "table": "runner.domains.tables.reader.TablePreprocessing",
    "tokens": "runner.domains.language.from_tables.tokens.TokenPreprocessing",
    "text": "runner.domains.language.text.TextPreprocessing",
}
"""The first preprocessing.json had a `kind` and no `_target_`."""


def current_name(name: str) -> str:
    """Where the object that a release called `name` is now."""
    return _renamed(name, MOVED)


def released_name(name: str) -> str:
    """The inverse, for digests of settings: those of a checkpoint must survive a move."""
    return _renamed(name, {new: old for old, new in MOVED.items()})


def _renamed(name: str, moves: Mapping[str, str]) -> str:
    old = max((old for old in moves if is_within(name, old)), key=len, default=None)
    return name if old is None else moves[old] + name.removeprefix(old)


def with_targets(node: object, rename: Callable[[str], str]) -> object:
    """A copy of a config, or of a part of one, with every `_target_` renamed."""
    if isinstance(node, list):
        return [with_targets(item, rename) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: with_targets(value, rename) for key, value in node.items()}
    if isinstance(target := copy.get("_target_"), str):
        copy["_target_"] = rename(target)
    return copy


def edition_of(record: Mapping[str, object]) -> int:
    """A run that doesn't record it may be of edition 2 as well. Its config tells the rest."""
    return int(str(record.get("defaults", 1)))


def predates_checks(edition: int) -> bool:
    """Whether it is of release 0.1.0, which checked, inherited and remembered nothing."""
    return edition <= 2


def upgraded_runtime(record: RunRecord) -> Runtime:
    """A run from before there was packing goes on without it."""
    return cast(Runtime, {"packing": {}, **record})


def split_names(stored: Iterable[str]) -> list[str]:
    """In splits.npz. With NumPy before 2.2, an argument of `savez` was stored as an array too."""
    return [name for name in stored if name != "allow_pickle"]


def upgraded_config(stored: Tree, record: Mapping[str, object]) -> Tree:
    """A run's config with today's keys and names, and the same meaning."""
    tree = cast(Tree, with_targets(stored, current_name))
    for old in _applying(tree, edition_of(record)):
        if lookup(tree, old.key) is ABSENT:
            assign(tree, tuple(old.key.split(".")), old.value)
    defaults = read_yaml(plugins.CORE_CONF / "config.yaml")
    del defaults["defaults"]
    tree = defaults | tree
    for section, usual in ((tree, defaults), (subtree(tree, "hooks"), subtree(defaults, "hooks"))):
        for name, value in section.items():
            if name != "hooks" and isinstance(value, dict) and "_target_" not in value:
                section[name] = subtree(usual, name) | value
    return tree


def old_defaults(composed: Tree, edition: int) -> dict[str, object]:
    """The values that a config, as composed today, had in that edition unless the user set them."""
    found: dict[str, object] = {}
    for old in _applying(composed, 1):
        if old.until >= edition or lookup(composed, old.key) is ABSENT:
            found.setdefault(old.key, old.value)
    return found if edition < DEFAULTS else {}


def kept_defaults(composed: Tree, stored: Tree, edition: int) -> dict[str, object]:
    """As `old_defaults`, for the same command again: the run's own values stand."""
    older = old_defaults(composed, edition)
    if older and lookup(stored, "optimizer.lr") is not ABSENT and subtree(composed, "optimizer"):
        older["optimizer.lr"] = None  # Until edition 2, a user's optimizer got AdamW's rate.
    return {key: lookup(stored, key, value) for key, value in older.items()}


@contextmanager
def readers_as_in(edition: int, data: Mapping[str, object]) -> Iterator[None]:
    """A user's function may call a built-in reader, whose own defaults no config records."""
    with ExitStack() as restore:

        def replace(function: object, attribute: str, value: object) -> None:
            restore.callback(setattr, function, attribute, getattr(function, attribute))
            setattr(function, attribute, value)

        if predates_checks(edition) and not str(data["_target_"]).startswith("runner."):
            plan = pkgutil.resolve_name("runner.data.splits.SplitPlan").__init__
            replace(plan, "__defaults__", (*plan.__defaults__[:-1], "apart"))
            for old in reversed(_OLD_DEFAULTS):
                if old.target and old.key.startswith("data."):
                    reader, name = pkgutil.resolve_name(old.target), old.key.removeprefix("data.")
                    replace(reader, "__kwdefaults__", reader.__kwdefaults__ | {name: old.value})
        yield


def _applying(tree: Tree, edition: int) -> Iterator[OldDefault]:
    for old in _OLD_DEFAULTS:
        target = lookup(tree, f"{old.key.partition('.')[0]}._target_")
        if old.until >= edition and old.target in (None, target):
            yield old
    # Until edition 2, torch's epoch schedulers were stepped after each step, like any other.
    for key in ("scheduler", *(f"optimizers.{n}.scheduler" for n in subtree(tree, "optimizers"))):
        if edition <= 2 and subtree(tree, key) and lookup(tree, f"{key}.unit") is ABSENT:
            yield OldDefault(2, f"{key}.unit", "step")
