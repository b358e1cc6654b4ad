"""What sweep.json holds. docs/sweeps.md describes it for users."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from runner.common.status import Status
from runner.store.records import Direction, Environment, Metrics

Params = dict[str, object]
"""The swept keys and their values."""


class TrialRecord(TypedDict):
    number: int
    setting: int
    dir: str
    overrides: list[str]
    params: Params
    status: Status
    value: float | None
    error: str | None
    details: str | None
    steps: int
    epochs: int
    seconds: float
    steps_trained: NotRequired[int]
    """The steps that were computed for the trial, counting those that were computed again."""
    steps_shared: NotRequired[int]
    """The first steps, which another trial has trained for it."""
    total_steps: NotRequired[int]
    """The steps in the trial's whole budget."""
    goal: NotRequired[int]
    """The rung at which the trial is to pause, or did."""
    threads: NotRequired[int]
    bases: NotRequired[list[int]]
    """The indices in the sweep's `bases` on which the trial ran."""
    init_from: NotRequired[str]
    """The sweep that `init_from` names. The trial's overrides name one of its trials."""
    caveat: NotRequired[str]
    """Why the trial may not compare with the others, as the end of a sentence."""
    selected: NotRequired[bool]
    """Its value got its setting more seeds, so it doesn't count beside theirs."""
    objectives: NotRequired[Metrics]


class Entrant(TypedDict):
    """How a setting stands under `sweep.seeds=auto`. It is `out` if it failed or wasn't picked."""

    role: Literal["leader", "rival", "dropped", "out"]
    p: float | None
    """The adjusted p of its latest test against the leader."""


class SweepVerdict(TypedDict):
    outcome: Literal["open", "leads", "tie", "undecided", "unopposed"]
    settings: list[int]
    """The settings that are not clearly behind, the leader first."""
    seeds: int
    margin: float


class SettingRecord(TypedDict):
    """One point of the search space. Its trials are its repeats, over seeds and folds."""

    number: int
    params: Params
    overrides: list[str]
    trials: list[int]
    status: Status
    mean: float | None
    spread: float | None
    race: NotRequired[Entrant]
    objectives: NotRequired[Metrics]


class BestSetting(TypedDict):
    setting: int
    params: Params
    value: float | None
    trial: int
    dir: str
    overrides: list[str]
    command: str
    refit: NotRequired[str]
    """With folds, the command that trains on the rows of them all."""


class Request(TypedDict):
    """The command that started the sweep."""

    overrides: list[str]
    config_dir: str | list[str] | None
    config_name: str | None
    space: dict[str, object] | None
    """The content of the file that was named as the search space."""


class Workdir(TypedDict):
    """The command's working folder, and names in it by which it is recognised after a move."""

    path: str
    from_sweep: str
    holds: list[str]


class SealedSetting(TypedDict):
    """Digests of the environment values in one setting's config, to detect a change."""

    overrides: list[str]
    sealed: Environment


class Basis(TypedDict):
    """One state of the trials' code, data and environment. `sweep.accept` adds another."""

    changed: list[str]
    """What differs from the basis before."""
    restarts: bool
    """Whether the change makes trials start over, rather than resume from a checkpoint."""
    code: str
    """The folder within `.code` that holds this basis's copy of the code."""
    code_files: dict[str, str]
    """The digest of each Python file, by name."""
    data_files: dict[str, str]
    """The digest of each input file, by name."""
    environment: list[SealedSetting]
    any_data: bool
    """Whether trials may read other data than one another."""


class ConfigFile(TypedDict):
    """A file that the configs are composed from."""

    source: str
    """Where the file was first read."""
    copy: str | None
    """The copy's path within `.conf`. None for an installed file."""
    digest: str | None


class Start(TypedDict):
    """The sweep that `init_from` names, and the setting whose trials are started from."""

    dir: str
    params: Params


class ModelRecord(TypedDict, total=False):
    """What `sweep.sampler=auto` has learnt and can't work out again from the trials."""

    kernel: list[float]
    age: int
    """How many jobs had run when the kernel was tuned."""


class SweepRecord(TypedDict):
    format: int
    dir: str
    id: str | None
    name: str
    created: str
    status: Status
    metric: str | None
    mode: Direction | None
    sampler: str | None
    seconds: float
    best: BestSetting | None
    importance: dict[str, float] | None
    trials: list[TrialRecord]
    settings: list[SettingRecord]
    steps_trained: NotRequired[int]
    trainings: NotRequired[float]
    """`steps_trained` in the unit of `sweep.budget`."""
    model: NotRequired[ModelRecord]
    verdict: NotRequired[SweepVerdict]
    objectives: NotRequired[dict[str, Direction]]
    front: NotRequired[list[int]]
    defaults: NotRequired[int]
    """The edition of the built-in defaults that the trials take."""
    starts: NotRequired[dict[str, Start]]
    request: NotRequired[Request]
    workdir: NotRequired[Workdir]
    bases: NotRequired[list[Basis]]
    config_files: NotRequired[dict[str, ConfigFile]]
    caveats: NotRequired[list[str]]
    """Sentences that are to be shown with the leaderboard."""
