"""What a run's JSON files hold. docs/run-folder.md describes them for users."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Literal, NotRequired, Self, cast

from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12.

from runner.common.failures import exit_code
from runner.common.files.json_files import FORMAT
from runner.common.status import Direction as Direction
from runner.common.status import Status

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Metrics = dict[str, float | None]
"""Values by name, as in `val/loss`. An undefined one is None."""


class Best(TypedDict):
    step: int
    metric: str
    value: float | None


class KeptWeights(TypedDict):
    step: int
    value: float | None
    file: str


class Outcome(dict[str, object]):
    """How a run or a sweep ended: a dict of plain values, whose keys are attributes too."""

    exception: BaseException | None = None
    """The exception that ended the run or sweep early, if any. It is not among the keys."""

    @property
    def status(self) -> Status:
        return Status(str(self["status"]))

    @status.setter
    def status(self, status: Status) -> None:
        self["status"] = status.value

    @property
    def exit_code(self) -> int:
        return 0 if self.exception is None else exit_code(self.exception)

    if not TYPE_CHECKING:  # So that mypy knows only the attributes that a subclass declares.

        def __getattr__(self, name: str) -> object:
            try:
                return self[name]
            except KeyError:
                raise AttributeError(name) from None

        def __setattr__(self, name: str, value: object) -> None:
            if name in self and name != "status":
                self[name] = value
            else:
                super().__setattr__(name, value)


class Result(Outcome):
    """The content of result.json. `result.steps` is the same as `result["steps"]`."""

    dir: str | None
    steps: int
    epochs: int
    metrics: Metrics
    best: Best | None
    error: str | None

    @property
    def best_weights(self) -> list[KeptWeights]:
        """The kept weights, best first. Empty unless `hooks.checkpoint.best` is above 1."""
        return cast(list[KeptWeights], self.get("best_weights", []))

    @property
    def seconds(self) -> float | None:
        """How long training took, over all resumes. Runs of earlier releases have None."""
        return cast(float | None, self.get("seconds"))

    @classmethod
    def empty(cls, folder: str | None, status: Status) -> Self:
        """The result of a run that has taken no step."""
        counts = {"steps": 0, "epochs": 0, "metrics": {}, "best": None, "error": None}
        return cls(format=FORMAT, dir=folder, status=status.value, **counts)

    def ended_by(self, error: BaseException) -> Self:
        self.status, self.exception = Status.after(error), error
        return self


class Runtime(TypedDict, total=False):
    """The values that the `auto` settings resolved to. These affect the last bits of a result.

    Each model transform adds its state under a key of its own, such as `channels_last`.
    """

    device: str
    threads: int
    processes: int


class Resume(Runtime):
    """One continuation of a run, with the runtime values that differed from before."""

    time: str
    command: list[str]
    step: int
    changed: dict[str, dict[Literal["from", "to"], object]]
    versions: dict[str, str]


class DataRecord(TypedDict):
    fingerprint: str
    probes: dict[str, str]
    """The digests of a few training samples, by row."""
    rows: dict[str, int | None]
    held_out: NotRequired[dict[str, str]]
    """By split, a digest of the rows and targets, which no preparation of the inputs changes."""
    processes: NotRequired[list[DataRecord]]
    """Each process's own record, if the data shards itself."""
    shards: NotRequired[int]
    """How many shards the training stream was cut into."""


class Reference(TypedDict):
    """A `${...}` of the config, which config.yaml holds only as its value."""

    key: list[object]
    """The key's path. YAML allows other keys than text."""
    expression: str
    value: object


class CodeVersion(TypedDict):
    """One state of the user's code that has trained the run."""

    digest: str
    step: int
    """The step from which this version ran."""
    folder: str
    """The folder of its copy, relative to the run's folder."""
    files: dict[str, str]
    """Each file's SHA-256, by its path within that folder."""


class Environment(TypedDict):
    """Tells whether the values from the environment have changed, but not what they were."""

    salt: str
    check: str
    """Tells whether this machine's secret key is the one that made the digests."""
    digests: dict[str, str]


class InitialWeights(TypedDict):
    """The weights file that `init_from` resolved to."""

    file: str
    digest: str


class Rerun(TypedDict):
    of: str
    """The id of the run that is repeated."""
    doubts: list[str]
    """The reasons why the rerun may not be bit-identical."""


class Shared(TypedDict):
    """The first steps of a sweep's trial, which another trial has trained for it."""

    trial: int
    steps: int


class Git(TypedDict):
    commit: str
    dirty: bool


class RunRecord(Runtime):
    """The content of run.json. The optional keys are added when training starts."""

    id: str
    name: str
    created: str
    command: list[str]
    overrides: list[str]
    choices: dict[str, str | list[str] | None]
    """The option that was chosen in each config group."""
    defaults: NotRequired[int]
    """The edition of the built-in defaults that the run began with."""
    workdir: str
    workdir_from_run: NotRequired[str]
    local_paths: list[str]
    """The config's relative paths, which mean something only in `workdir`."""
    git: Git | None
    resumes: list[Resume]
    references: NotRequired[list[Reference]]
    calls: NotRequired[dict[str, str]]
    """The results of the user's OmegaConf resolvers, which are reused when the run is reopened."""
    schemas: NotRequired[list[list[str]]]
    """The package and name of each ConfigStore entry in the config."""
    directions: NotRequired[dict[str, Direction | None]]
    versions: NotRequired[dict[str, str]]
    data: NotRequired[DataRecord]
    code: NotRequired[list[CodeVersion]]
    """The versions of the user's code, oldest first."""
    config: NotRequired[dict[str, object]]
    """config.yaml as runner wrote it, so that an edit is noticed."""
    environment: NotRequired[Environment]
    inputs_digest: NotRequired[str]
    """The digest of preprocessing.json."""
    source_files: NotRequired[list[str]]
    """Digests of the paths of the files that the data was read from."""
    split_digest: NotRequired[str]
    """The digest of the rows in splits.npz."""
    initial_weights: NotRequired[InitialWeights]
    rerun: NotRequired[Rerun]
    shared: NotRequired[Shared]


def first_misfit(content: object, record: type) -> str | None:
    """The dotted key of the first value read from JSON that is missing or of a wrong type."""
    from pydantic import ValidationError

    try:
        _adapter(record).validate_python(content, strict=True)
    except ValidationError as invalid:
        for error in invalid.errors():
            is_status = error["type"] == "is_instance_of" and error["input"] in list(Status)
            if not is_status:  # JSON holds a status as text.
                return _key_of(error["loc"], content, error["type"] == "missing")
    return None


@cache
def _adapter(record: type) -> TypeAdapter[object]:
    """The record's validator, built at first use to spare a new run the milliseconds."""
    from pydantic import TypeAdapter

    return TypeAdapter(record)


def _key_of(location: tuple[int | str, ...], content: object, is_missing: bool) -> str:
    """The dotted key for a pydantic error's location, without the names of union members."""
    parts = []
    for part in location:
        items = dict(enumerate(content)) if isinstance(content, list) else content
        if isinstance(items, dict) and part in items:
            content = items[part]
        elif not is_missing:
            break
        parts.append(str(part))
    return ".".join(parts)
