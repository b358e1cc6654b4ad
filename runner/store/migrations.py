"""Opening what earlier releases stored: their names, their defaults and their files.

This is the only place that knows old formats, and the only one in the core that names built-ins.
"""

import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from runner.common import plugins
from runner.common.failures import is_users_file
from runner.common.files.json_files import read_json
from runner.common.files.paths import local_path
from runner.common.files.yaml_files import read_yaml
from runner.common.findings import ALL
from runner.common.trees import ABSENT, Tree, assign, copy_tree, is_within, lookup, subtree
from runner.common.types import StateDict
from runner.errors import ConfigError, RunnerError
from runner.store.records import RunRecord, Runtime
from runner.store.sweep_records import TrialRecord

if TYPE_CHECKING:
    from importlib.abc import Loader

    from torch import Tensor

T = TypeVar("T")

DEFAULTS = 6
"""The edition of the built-in defaults. run.json and sweep.json record it."""


class OldDefault(NamedTuple):
    until: int
    """The last edition that had this default."""
    key: str
    value: object
    target: str | None = None
    """The `_target_` that takes `key` as an argument. None if the default always applies."""


_TABLE = "runner.domains.tables.reader.load_table"
_HF = "runner.integrations.hf.model.load_model"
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
    OldDefault(3, "data.revision", 3, _TABLE),
    OldDefault(3, "loader.seeding", "sample"),
    OldDefault(3, "data.background", "white", "runner.domains.vision.images.load_images"),
    OldDefault(3, "model.mirror", False, "runner.domains.vision.models.cnn.CNN"),
    OldDefault(3, "optimizer.convolutions", False, "runner.optim.muon.MuonWithAdamW"),
    OldDefault(3, "optimizer.convolutions", False, "runner.optim.muon.Float32Muon"),
    OldDefault(3, "model.head", None, _HF),
    OldDefault(3, "model.pad_id", None, _HF),
    OldDefault(3, "evaluators.text_match.tokenize", "13a", "runner.evaluators.TextMatch"),
    OldDefault(4, "trainer.cache_frozen", False),
    OldDefault(5, "trainer.tf32", False),
    OldDefault(5, "loader.workers", 0),
)
"""The defaults that changed, oldest first. A key's first value is also what omitting it meant."""

MOVED = {
    "runner.data.conll": "runner.domains.language.conll",
    "runner.data.conll.loading.TagPreprocessing": "runner.domains.language.conll.TagPreprocessing",
    "runner.data.images": "runner.domains.vision.images",
    "runner.data.images.preprocessing.ImagePreprocessing": (
        "runner.domains.vision.images.ImagePreprocessing"
    ),
    "runner.data.mnist": "runner.domains.vision.mnist",
    "runner.data.strips": "runner.domains.vision.strips",
    "runner.data.table": "runner.domains.tables.reader",
    "runner.data.table.prompts": "runner.domains.language.from_tables.prompts",
    "runner.data.table.tokens": "runner.domains.language.from_tables.tokens",
    "runner.data.text": "runner.domains.language.text",
    "runner.data.tokenised_text.TokenisedText": "runner.domains.language.text.TokenisedText",
    "runner.data.tokens": "runner.domains.language.tokens",
    "runner.data.tokens.preprocessing.TokenIds": "runner.domains.language.tokens.TokenIds",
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
_PREPROCESSING_BY_KIND = {
    "arrays": "runner.data.arrays.ArrayPreprocessing",
    "scaled_arrays": "runner.data.bundled.ScaledArrays",
    "images": "runner.domains.vision.images.ImagePreprocessing",
    "table": "runner.domains.tables.reader.TablePreprocessing",
    "tokens": "runner.domains.language.from_tables.tokens.TokenPreprocessing",
    "text": "runner.domains.language.text.TextPreprocessing",
}
"""The first preprocessing.json had a `kind` and no `_target_`."""
_DOTTED_NAME = re.compile(r"(?<![\w./])runner(\.\w+)+")
_OLD_NAMES_VARIABLE = "RUNNER_OLD_NAMES"
"""Set while the names in `MOVED` resolve. Workers and trials inherit it."""


class MovedError(ConfigError, ImportError):
    """A new run's code imports a name that has moved."""

    @classmethod
    def of(cls, name: str) -> "MovedError":
        inside = [new for old, new in MOVED.items() if is_within(old, name)]
        new = current_name(name) if current_name(name) != name else inside[0]
        own = [frame for frame in traceback.extract_stack() if is_users_file(frame.filename)]
        where = f"\nThe import is in {own[-1].filename}, line {own[-1].lineno}." if own else ""
        return cls(f"Your code imports '{name}', which has moved. Import '{new}'.{where}")


def current_name(name: str) -> str:
    """Where the object that a release called `name` is now."""
    return _renamed(name, MOVED)


def released_name(name: str) -> str:
    """The inverse of `current_name`, so that a checkpoint's digest of settings survives a move."""
    return _renamed(name, {new: old for old, new in MOVED.items()})


def _renamed(name: str, moves: Mapping[str, str]) -> str:
    """The name with its longest dotted prefix in `moves` replaced."""
    prefix = name
    while prefix and prefix not in moves:
        prefix = prefix.rpartition(".")[0]
    return moves[prefix] + name.removeprefix(prefix) if prefix else name


def with_targets(node: T, rename: Callable[[str], str] = current_name) -> T:
    """A copy of a config, or of a part of one, with each `_target_` or other name renamed."""
    if isinstance(node, list):
        return cast(T, [with_targets(item, rename) for item in node])
    if isinstance(node, dict):
        return cast(T, {key: with_targets(value, rename) for key, value in node.items()})
    return cast(T, rename(node)) if isinstance(node, str) and node.startswith("runner.") else node


def upgraded_override(word: str) -> str:
    return _DOTTED_NAME.sub(lambda name: current_name(name[0]), word) if "runner." in word else word


def accepts_old_names() -> bool:
    return _OLD_NAMES_VARIABLE in os.environ


@contextmanager
def names_as_in(edition: int) -> Iterator[None]:
    """While a release's run or sweep is worked on, its code and config files may use old names."""
    if not predates_checks(edition) or accepts_old_names():
        yield
        return
    os.environ[_OLD_NAMES_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_OLD_NAMES_VARIABLE, None)
        for name in [name for name, each in list(sys.modules.items()) if type(each) is _OldModule]:
            del sys.modules[name]


def composed_again(compose: Callable[[], T], folder_of: Callable[[T], str | None]) -> T:
    """Compose a command. If its folder holds a release's run or sweep, old names are accepted.

    The folder is known only after composing, which may already have imported the user's code.
    """
    moved = None
    try:
        if not _holds_old_run(folder_of(composed := compose())):
            return composed
    except MovedError as error:
        moved = error
    with names_as_in(1):
        composed = compose()
    if moved and not _holds_old_run(folder_of(composed)):
        raise moved
    return composed


def _holds_old_run(folder: str | None) -> bool:
    for name in ("run.json", "sweep.json") if folder else ():
        with suppress(RunnerError, ValueError):  # Opening the folder reports any damage.
            return predates_checks(edition_of(read_json(local_path(str(folder)) / name)))
    return False


def find_old_module(name: str) -> ModuleSpec | None:
    """A stand-in for a module of runner's that has moved. None if there never was one."""
    if not any(is_within(name, old) or is_within(old, name) for old in MOVED):
        return None
    if not accepts_old_names():
        raise MovedError.of(name)
    return ModuleSpec(name, cast("Loader", _OldModuleLoader()), is_package=True)


class _OldModule(ModuleType):
    """Looks each attribute up where it is now."""

    def __getattr__(self, attribute: str) -> object:
        old = f"{self.__name__}.{attribute}"
        if attribute == "__all__":  # For `import *`.
            module = pkgutil.resolve_name(current_name(self.__name__))
            return getattr(module, attribute, [name for name in vars(module) if name[0] != "_"])
        if attribute.startswith("__") or current_name(old) == old:
            raise AttributeError(f"module '{self.__name__}' has no attribute '{attribute}'")
        if not accepts_old_names():
            raise MovedError.of(old)
        return pkgutil.resolve_name(current_name(old))


class _OldModuleLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code of its own."""


def edition_of(record: Mapping[str, object]) -> int:
    """The recorded edition of the defaults, or 1. A run without one may also be of edition 2."""
    return int(str(record.get("defaults", 1)))


def predates_checks(edition: int) -> bool:
    """Whether the edition is that of release 0.1.0 or earlier, which had no checks to `allow`."""
    return edition <= 2


def loads_test_early(edition: int) -> bool:
    """Whether a data module is set up for the test before training, which may change training."""
    return edition <= 3


def upgraded_runtime(record: RunRecord) -> Runtime:
    """The record's runtime values. A run that predates packing continues without packing."""
    return cast(Runtime, {"packing": {}, **record})


def upgraded_checkpoint(stored: StateDict) -> StateDict:
    """A trainer's state of any released format, in the present one."""
    state: StateDict = {"flags": {"training": {}, "requires_grad": {}}} | stored
    if only := dict(state.pop("updater", {})):  # Format 1 had one optimizer, without a name.
        scaler = {"scaler": only.pop("scaler")} if "scaler" in only else {}
        state["step"] = {"optimizers": {"default": only}} | scaler
        if "settings" in state:
            state["settings"] = {"default": state["settings"]}
    nothing: StateDict = {"parts": {}, "attributes": {}, "generators": {}, "on_device": []}
    state["processes"] = [{"held_by_task": nothing} | each for each in state["processes"]]
    return state


def split_names(stored: Iterable[str]) -> list[str]:
    """The splits in splits.npz. NumPy before 2.2 stored an argument of `savez` there too."""
    return [name for name in stored if name != "allow_pickle"]


def split_key(plan: Mapping[str, object]) -> dict[str, object]:
    """The `split` settings for a fingerprint. Runs from before `copies` must keep theirs."""
    return {name: value for name, value in plan.items() if value != "apart"}


def strategy_state(process: Mapping[str, object]) -> dict[str, object]:
    """A checkpoint's strategy state. Before that was saved, DDP always sought unused weights."""
    return cast(dict[str, object], process.get("strategy", {"searches": True}))


def upgraded_tensor(node: Mapping[str, object], tensors: Mapping[str, "Tensor"]) -> "Tensor | None":
    """A snapshot node's sparse tensor, which format 1 stored densely. None for other nodes."""
    return tensors[str(node["sparse"])].to_sparse() if "sparse" in node else None


def upgraded_inputs(inputs: Tree) -> Tree:
    """preprocessing.json, with the class that reads it under today's name."""
    target = inputs.get("_target_", _PREPROCESSING_BY_KIND.get(str(inputs["kind"])))
    return inputs if target is None else inputs | {"_target_": with_targets(target)}


def unlisted_code(copies: Iterable[Path]) -> dict[str, Path]:
    """The Python files in `copies`, by name, as release 0.1.0 listed none. The first copy wins."""
    files: dict[str, Path] = {}
    for copy in copies:
        files = {file.relative_to(copy).as_posix(): file for file in copy.rglob("*.py")} | files
    return files


def unrecorded_edits(record: RunRecord, changed: Mapping[str, T]) -> dict[str, T]:
    """Edits to config.yaml in a run of release 0.1.0, whose run.json has no config to compare.

    `changed` has the keys that differ from the checkpoint's config.
    """
    if "config" in record:
        return {}
    overridden = [key for resume in record["resumes"] for key in resume["changed"]]
    return {key: change for key, change in changed.items() if not is_within(key, *overridden)}


def bases_of(trial: TrialRecord) -> list[int]:
    """The bases on which a trial ran. Release 0.1.0 recorded none, so it has only the first."""
    return trial.get("bases", [0])


def steps_trained(trial: TrialRecord) -> int:
    """Earlier releases recorded only how far a trial got."""
    return trial.get("steps_trained", trial["steps"])


def matches_starts(sweep: Mapping[str, object]) -> bool:
    """In an older sweep, `init_from=SWEEP` gave every trial that sweep's best trial."""
    return "starts" in sweep


def took_later_figures(trial: TrialRecord, resumed_at: int) -> bool:
    """Whether sweep.json has the trial's figures from after its own resume, as in release 0.1.0."""
    return "bases" not in trial and trial["steps"] > resumed_at


def budget_was_changed(record: RunRecord) -> bool:
    """Whether a resume changed the run's length. After `took_later_figures`, steps can't tell."""
    with suppress(LookupError, TypeError):
        changes = (resume["changed"] for resume in record["resumes"])
        return any("trainer.epochs" in each or "trainer.steps" in each for each in changes)
    return False


def is_legacy_media(artefact: Mapping[str, object]) -> bool:
    """Whether a picture or text is of release 0.1.0, which stored JSON with the user's own keys."""
    return not artefact.keys() & {"png", "text", "history"}


def upgraded_config(stored: Tree, record: Mapping[str, object]) -> Tree:
    """A run's config with today's keys and names, and the same meaning."""
    tree = with_targets(stored)
    for old in _applicable_defaults(tree, edition_of(record)):
        if lookup(tree, old.key) is ABSENT:
            assign(tree, tuple(old.key.split(".")), old.value)
    defaults = copy_tree(_todays_defaults())
    tree = defaults | tree
    for section, usual in ((tree, defaults), (subtree(tree, "hooks"), subtree(defaults, "hooks"))):
        for name, value in section.items():
            if name != "hooks" and isinstance(value, dict) and "_target_" not in value:
                section[name] = subtree(usual, name) | value
    return tree


@cache
def _todays_defaults() -> Tree:
    defaults = read_yaml(plugins.CORE_CONF / "config.yaml")
    del defaults["defaults"]
    return defaults


@cache
def todays_default(key: str, option: str) -> object:
    """The built-in value of a key, given the option that a run chose in the key's group."""
    group, _, rest = key.partition(".")
    files = (folder / group / f"{option}.yaml" for folder in plugins.conf_folders())
    own = next((read_yaml(file) for file in files if option.isidentifier() and file.is_file()), {})
    return lookup(own, key, lookup(own, rest, lookup(_todays_defaults(), key)))


def old_defaults(composed: Tree, edition: int) -> dict[str, object]:
    """The values that a config, as composed today, had in that edition unless the user set them."""
    found: dict[str, object] = {}
    for old in _applicable_defaults(composed, 1):
        if old.until >= edition or lookup(composed, old.key) is ABSENT:
            found.setdefault(old.key, old.value)
    return found if edition < DEFAULTS else {}


def kept_defaults(composed: Tree, stored: Tree, edition: int) -> dict[str, object]:
    """As `old_defaults`, for a command repeated on its run: the stored values win."""
    older = old_defaults(composed, edition)
    if older and lookup(stored, "optimizer.lr") is not ABSENT and subtree(composed, "optimizer"):
        older["optimizer.lr"] = None  # Until edition 2, a user's optimizer got AdamW's rate.
    return {key: lookup(stored, key, value) for key, value in older.items()}


@contextmanager
def readers_as_in(edition: int, data: Mapping[str, object]) -> Iterator[None]:
    """Inside the block, the built-in readers and `SplitPlan` have their old default arguments.

    A user's function may call a built-in reader, whose own defaults no config records.
    """
    if edition >= DEFAULTS or str(data["_target_"]).startswith("runner."):
        yield
        return
    from unittest.mock import patch

    plan = pkgutil.resolve_name("runner.data.splits.SplitPlan").__init__
    with ExitStack() as old:
        old.callback(setattr, plan, "__defaults__", plan.__defaults__)
        if predates_checks(edition):
            plan.__defaults__ = (*plan.__defaults__[:-1], "apart")  # The last field is `copies`.
        for until, key, value, target in reversed(_OLD_DEFAULTS):  # So that the oldest prevails.
            if until >= edition and target and key.startswith("data."):
                with suppress(ImportError):  # The reader's domain may not be installed.
                    defaults = pkgutil.resolve_name(target).__kwdefaults__
                    old.enter_context(patch.dict(defaults, {key.removeprefix("data."): value}))
        yield


def _applicable_defaults(tree: Tree, edition: int) -> Iterator[OldDefault]:
    for old in _OLD_DEFAULTS:
        target = lookup(tree, f"{old.key.rpartition('.')[0]}._target_")
        if old.until >= edition and old.target in (None, target):
            yield old
    # Until edition 2, torch's epoch schedulers were stepped after each step, like any other.
    for key in ("scheduler", *(f"optimizers.{n}.scheduler" for n in subtree(tree, "optimizers"))):
        if edition <= 2 and subtree(tree, key) and lookup(tree, f"{key}.unit") is ABSENT:
            yield OldDefault(2, f"{key}.unit", "step")
