"""A set of evaluators, fed by a task and merged over processes."""

import copy
from collections.abc import Iterable, Mapping, Sequence

from runner.common.artefacts import Artefact
from runner.common.status import Direction
from runner.common.types import StateDict
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError
from runner.evaluators import Evaluator
from runner.evaluators.base import BatchError
from runner.evaluators.decisions import DecisionEvaluator
from runner.tasks import BatchResult, Task
from runner.tasks.base import Compared
from runner.tasks.losses import USUALLY_IGNORED


class Scores:
    def __init__(
        self,
        evaluators: Iterable[Evaluator] | Mapping[str, Evaluator],
        ignored: int = USUALLY_IGNORED,
        classes: Sequence[str] | None = None,
    ) -> None:
        """`ignored` is the label that the task leaves out, and `classes` names the others."""
        if not isinstance(evaluators, Mapping):
            listed = list(evaluators)
            types = [getattr(evaluator, "type", None) for evaluator in listed]
            evaluators = {
                str(kind) if types.count(kind) == 1 else f"{kind}_{number}": evaluator
                for number, (kind, evaluator) in enumerate(zip(types, listed, strict=True))
            }
        self.evaluators = dict(evaluators)
        self.val_directions: dict[str, Direction | None] = {"val/loss": "min"}
        """Which way each value is better, under its name in validation."""
        owners = {"loss": "the task"}
        for key, evaluator in self.evaluators.items():
            if not isinstance(evaluator, Evaluator):
                raise ConfigError(
                    f"evaluators.{key} must be a runner.evaluators.Evaluator, not "
                    f"{type(evaluator).__name__}. Wrap a torchmetrics Metric in TorchMetric."
                )
            if ignored != USUALLY_IGNORED:
                evaluator.ignore_label(ignored)
            evaluator.name_classes(classes)
            for name, direction in evaluator.names.items():
                if name in owners:
                    raise ConfigError(
                        f"Both {owners[name]} and evaluators.{key} give a value named '{name}'. "
                        f"Set a prefix on one: evaluators.{key}.prefix={key}"
                    )
                owners[name] = f"evaluators.{key}"
                self.val_directions[f"val/{name}"] = direction
        deciding = [e for e in self.evaluators.values() if isinstance(e, DecisionEvaluator)]
        if any(getattr(each, "positive_label", None) == 0 for each in deciding):
            for each in deciding:  # So that one threshold means one decision.
                each.positive = 0

    def reset(self) -> None:
        for evaluator in self.evaluators.values():
            evaluator.reset()

    def update(self, task: Task, result: BatchResult) -> None:
        if self.evaluators and result.output is None:
            raise ConfigError(
                f"{type(task).__name__} gave no output for the evaluators. Return "
                "runner.BatchResult(loss, output=..., target=...), or use evaluators=[]."
            )
        by_need: dict[str, Compared | None] = {}
        for key, evaluator in self.evaluators.items():
            if evaluator.needs not in by_need:
                by_need[evaluator.needs] = task.for_evaluators(result, evaluator.needs)
            if (compared := by_need[evaluator.needs]) is None:
                continue
            extras = result.extras or {}
            keywords = {name: extras[name] for name in evaluator.keywords if name in extras}
            try:
                evaluator.update(*compared, **keywords)
            except DataError as error:
                reason = error.reason if isinstance(error, BatchError) else error
                raise DataError(
                    f"evaluators.{key}: {reason}\n"
                    "Check that `task` and `evaluators` suit the data and the model's output."
                ) from None

    def merge_across(self, ranks: Ranks) -> None:
        """Leave every process with the evaluators of all the rows, merged in the same order."""
        if ranks.size > 1 and self.evaluators:
            self.load_merged(ranks.gather(self.state_dict()))

    def load_merged(self, parts: list[StateDict]) -> None:
        first, *others = parts
        self.load_state_dict(first)
        for key, evaluator in self.evaluators.items():
            for states in others if key in first else ():
                other = copy.deepcopy(evaluator)
                other.load_state_dict(states[key])
                evaluator.merge(other)

    def compute(self) -> dict[str, float]:
        computed = (evaluator.compute() for evaluator in self.evaluators.values())
        return {name: float(value) for values in computed for name, value in values.items()}

    def take(self, ranks: Ranks) -> dict[str, float]:
        """The values so far; the count then starts again."""
        self.merge_across(ranks)
        values = self.compute()
        self.reset()
        return values

    def artefacts(self) -> dict[str, Artefact]:
        handed = (evaluator.artefacts() for evaluator in self.evaluators.values())
        return {name: artefact for artefacts in handed for name, artefact in artefacts.items()}

    def state_dict(self) -> StateDict:
        return {key: evaluator.state_dict() for key, evaluator in self.evaluators.items()}

    def load_state_dict(self, state: StateDict) -> None:
        for key in self.evaluators.keys() & state.keys():
            self.evaluators[key].load_state_dict(state[key])
