"""The keys that runner itself reads, typed. conf/config.yaml has their defaults and meanings."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from runner.config.value_types import (
    Accepts,
    Auto,
    Flag,
    NonNegative,
    Number,
    Positive,
    Share,
    Text,
    Texts,
    Whole0,
    Whole1,
    any_case,
)
from runner.data.targets import Targets

Node = dict[str, object]
"""A section with a `_target_`, whose other keys are that constructor's arguments."""

Unit = Literal["epoch", "step", "minute", "never"]
Precision = Literal["fp32", "bf16", "fp16"]

_PLURALS = {"epochs": "epoch", "steps": "step", "minutes": "minute", "nevers": "never"}
_PRECISIONS = {"32": "fp32", "float32": "fp32", "32-true": "fp32", "16": "fp16"}
_PRECISIONS |= {"float16": "fp16", "16-mixed": "fp16", "bfloat16": "bf16", "bf16-mixed": "bf16"}
_MAPPING = Accepts(lambda value: {} if value is None else value, "a mapping of names to values")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class RunSettings(Section):
    dir: Text | None
    name: Text | None
    tags: Texts
    note: Text | None


class SplitSettings(Section):
    val: Share
    test: Share
    seed: Whole0
    folds: Whole1
    fold: Whole0
    copies: Annotated[Literal["together", "apart"], any_case()]


class LoaderSettings(Section):
    batch_size: Whole1
    eval_batch_size: Whole1 | None
    shuffle: Flag
    drop_last: Flag
    workers: Whole0 | Auto
    inputs: Whole1
    pack: Flag | Auto
    shard: Annotated[Literal["auto", "own", "never"], any_case()]
    seeding: Annotated[Literal["batch", "sample"], any_case()]
    collate: object
    """A function's dotted name, a Node or None. It is checked when it is built."""


class TrainerSettings(Section):
    epochs: Whole1 | None
    steps: Whole1 | None
    accumulate: Whole1
    micro_batch: Whole1 | Auto
    clip_norm: Positive | None
    device: Text
    threads: Whole1 | Auto
    precision: Annotated[Precision, any_case(_PRECISIONS)]
    tf32: Flag | None
    channels_last: Flag | Auto
    compile: Flag | Annotated[Literal["step"], any_case()]
    devices: Whole1
    strategy: Annotated[Literal["ddp", "fsdp"], any_case()]
    profile: Flag
    overfit_batches: Whole1 | None
    limit_train_batches: Positive | None
    limit_val_batches: NonNegative | None
    limit_test_batches: NonNegative | None
    batch_per_process: Flag
    recompute: Texts
    cache_frozen: Flag | Auto


class MonitorSettings(Section):
    metric: Text
    mode: Annotated[Literal["auto", "min", "max"], any_case()]


class SweepSettings(Section):
    dir: Text | None
    sampler: Annotated[Literal["grid", "auto", "random", "tpe"], any_case()]
    budget: Positive | None
    trials: Whole1 | None
    minutes: Positive | None
    trial_minutes: Positive | None
    seed: Whole0
    pruner: Annotated[Literal["asha", "median"], any_case()] | None
    grace: Whole1
    seeds: Whole1 | Auto
    max_seeds: Whole1
    margin: NonNegative
    objectives: Texts
    folds: Whole1
    jobs: Whole1 | Auto
    fail_fast: Flag
    params: Annotated[dict[str, object], _MAPPING]
    paired: object
    exclude: object

    @property
    def is_plain_grid(self) -> bool:
        return self.sampler == "grid" and not (self.pruner or self.budget)

    @property
    def first_seeds(self) -> int:
        """The seeds that every setting gets."""
        return 1 if self.seeds == "auto" else self.seeds

    @property
    def most_seeds(self) -> int:
        return self.max_seeds if self.seeds == "auto" else self.seeds


class Facts(Section):
    """What runner learns from the data. Each is None until then, or if the data doesn't tell.

    Readers and plug-ins add facts of their own to these. `Config.facts` has them all.
    """

    model_config = ConfigDict(extra="allow")

    task: Annotated[Targets | SkipValidation[str | None], Field(union_mode="left_to_right")]
    """The task's `targets`: one of `Targets`, or any string from a plug-in's or user's task."""
    rare_positive: SkipValidation[bool | None]
    input_shape: SkipValidation[list[int] | None]
    features: SkipValidation[int | None]
    outputs: SkipValidation[int | None]
    target_mean: SkipValidation[list[float] | None]
    target_std: SkipValidation[list[float] | None]
    target_transform: SkipValidation[Literal["log", "log1p"] | None]
    class_weights: SkipValidation[list[float] | None]
    total_steps: SkipValidation[int | None]


class ScheduleSettings(Section):
    every: Positive
    unit: Annotated[Unit, any_case(_PLURALS)]
    start: NonNegative | None


class EvaluateSettings(ScheduleSettings):
    batches: Whole1 | None


class LogSettings(ScheduleSettings):
    grad_norm: Flag


class CheckpointSettings(ScheduleSettings):
    keep: Whole1 | None
    best: Whole1


class EarlyStopSettings(Section):
    patience: Whole0 | None
    min_delta: NonNegative
    baseline: Number | None


class SummarySettings(Section):
    depth: Whole0


class WorstSettings(Section):
    rows: Whole1


class BaselineSettings(Section):
    linear: Flag
    boosted: Flag


class HookSettings(Section):
    """A built-in hook's section is None when the hook is off, or replaced by a `_target_`."""

    nodes: SkipValidation[dict[str, Node | None]]
    """Every hook as plain values."""
    evaluate: EvaluateSettings | None = None
    log: LogSettings | None = None
    checkpoint: CheckpointSettings | None = None
    early_stop: EarlyStopSettings | None = None
    summary: SummarySettings | None = None
    worst: WorstSettings | None = None
    baselines: BaselineSettings | None = None

    @property
    def has_own(self) -> bool:
        """Whether any hook is the user's."""
        return any(isinstance(each, dict) for each in self.ordered.values())

    @property
    def ordered(self) -> dict[str, Section | Node | None]:
        """Every hook by name, in the order in which they run. None for one that is off."""
        return self.nodes | {name: hook for name, hook in self if isinstance(hook, Section)}


class Settings(Section):
    """A whole config. A value that refers to a fact is None until that fact is known."""

    seed: Whole0
    allow: Texts
    imports: Texts
    run: RunSettings
    init_from: Text | None
    init_prefix: Text | None
    init_strict: Flag
    freeze: Texts
    unfreeze_at: Whole0 | None
    split: SplitSettings
    loader: LoaderSettings
    trainer: TrainerSettings
    monitor: MonitorSettings
    sweep: SweepSettings
    facts: Facts

    model: SkipValidation[Node]
    data: SkipValidation[Node]
    task: SkipValidation[Node]
    optimizer: SkipValidation[Node | None]
    """None if there are `optimizers`, or if the task makes its own."""
    optimizers: SkipValidation[dict[str, Node]]
    scheduler: SkipValidation[Node | None]
    launcher: SkipValidation[Node | None]
    evaluators: SkipValidation[dict[str, Node | None]]
    loggers: SkipValidation[dict[str, Node | None]]
    callbacks: SkipValidation[dict[str, Node | None]]
    hooks: HookSettings
