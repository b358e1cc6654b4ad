"""What holds for every evaluator, and for a user's own."""

import collections
import copy
import inspect
import io
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from pytest import approx

from runner import evaluators
from runner.common import plugins
from runner.errors import ConfigError, DataError
from runner.evaluators import (
    AveragePrecision,
    ClassificationError,
    ConfusionMatrix,
    CTCEditDistance,
    Evaluator,
    LastColumnAUC,
    LastColumnSum,
    PrecisionRecall,
    Regression,
    Sum,
)

ROWS = 90


class MeanGap(Evaluator):
    names = {"gap": "min"}
    sums = ("gap", "rows")

    def update(self, output, target, weight=None):
        weight = torch.ones_like(target[:, 0]) if weight is None else weight
        gap = (output.double() - target).abs().sum(1)
        self.add(gap=(gap * weight).sum(), rows=weight.double().sum())

    def compute(self):
        return {"gap": self.gap / self.rows if self.rows else math.nan}


# name: class, arguments, shape of a row's output, shape of its target, range of its labels
CASES = {
    "error": (ClassificationError, {}, (5,), (), (0, 5)),
    "top3": (ClassificationError, {"top_k": 3}, (5,), (), (0, 5)),
    "error_tokens": (ClassificationError, {"ignore_index": 0}, (3, 5), (3,), (0, 5)),
    "error_ignored": (ClassificationError, {"ignore_index": 2}, (5,), (), (0, 5)),
    "error_multilabel": (ClassificationError, {}, (5,), (5,), (0, 2)),
    "precision": (PrecisionRecall, {}, (40,), (), (0, 30)),
    "precision_binary": (PrecisionRecall, {"positive_label": 1}, (1,), (), (0, 2)),
    "precision_multilabel": (PrecisionRecall, {"convention": "paddle"}, (5,), (5,), (0, 2)),
    "auc": (LastColumnAUC, {}, (2,), (), (0, 2)),
    "auc_bins": (LastColumnAUC, {"bins": 16}, (), (), (0, 2)),
    "ap_classes": (AveragePrecision, {}, (4,), (), (0, 4)),
    "ap_multilabel_bins": (AveragePrecision, {"bins": 16}, (3,), (3,), (0, 2)),
    "matrix": (ConfusionMatrix, {}, (5,), (), (0, 5)),
    "matrix_large": (ConfusionMatrix, {}, (300,), (), (0, 5)),
    "matrix_multilabel": (ConfusionMatrix, {}, (5,), (5,), (0, 2)),
    "regression": (Regression, {}, (3,), (3,), (0, 9)),
    "sum": (Sum, {}, (3,), (), (0, 9)),
    "last_column": (LastColumnSum, {}, (3,), (), (0, 9)),
    "own": (MeanGap, {}, (3,), (3,), (0, 9)),
    "ctc": (CTCEditDistance, {}, (8, 4), (4,), (1, 4)),
}
if "vision" in plugins.installed():
    CASES["iou"] = (evaluators.IoU, {"ignore_index": 1}, (4, 2, 3), (2, 3), (0, 4))
if "language" in plugins.installed():
    CASES["perplexity"] = (evaluators.Perplexity, {}, (3, 5), (3,), (0, 5))
every_case = pytest.mark.parametrize("case", CASES)


def make(case, **more):
    return CASES[case][0](**CASES[case][1], **more)


def data(case, seed=0, weighted=True):
    *_, output, target, labels = CASES[case]
    rng = np.random.default_rng(seed)
    arrays = [
        rng.integers(33, size=(ROWS, *output)).astype(np.float32) / 32,  # exact in bf16, with ties
        rng.integers(*labels, size=(ROWS, *target)),
        rng.integers(4, size=ROWS) / 4,
    ]
    return [torch.from_numpy(array) for array in arrays[: 2 + weighted]]


def fed(evaluator, batch, parts=(slice(None),)):
    for part in parts:
        evaluator.update(*(tensor[part] for tensor in batch))
    return evaluator


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


THIRDS = [slice(0, 30), slice(30, 60), slice(60, 90)]


@every_case
@pytest.mark.parametrize("weighted", [False, True])
def test_any_split_and_any_merge_give_the_whole_set(case, weighted):
    for seed in range(6):
        batch, rng = data(case, seed, weighted), np.random.default_rng(seed)
        whole = fed(make(case), batch)
        parts = np.split(rng.permutation(ROWS), np.sort(rng.integers(ROWS, size=12)))
        ranks = [make(case) for _ in range(seed + 1)]
        for part in [*parts, parts[0][:0]]:
            fed(ranks[rng.integers(len(ranks))], batch, [part])
        ranks += [make(case)]
        while len(ranks) > 1:
            other = ranks.pop(rng.integers(len(ranks)))
            if rng.random() < 0.5:
                state, other = through_a_file(other.state_dict()), copy.deepcopy(ranks[0])
                other.load_state_dict(state)
            ranks[rng.integers(len(ranks))].merge(other)
        assert ranks[0].artefacts() == whole.artefacts()
        assert ranks[0].compute() == approx(whole.compute(), rel=1e-12)


@every_case
def test_names_reset_and_a_second_pass(case):
    evaluator, batch = make(case, prefix="ema"), data(case, weighted=False)
    first = fed(evaluator, batch, THIRDS).compute()
    assert first == {f"ema_{k}": v for k, v in fed(make(case), batch, THIRDS).compute().items()}
    assert sorted(first) == sorted(evaluator.names)
    assert {type(value) for value in first.values()} == {float}
    assert evaluator.compute() == first
    fed(evaluator, batch, THIRDS).reset()
    assert all(map(math.isnan, evaluator.compute().values()))
    assert evaluator.artefacts() == {}
    assert fed(evaluator, batch, THIRDS).compute() == first


@every_case
def test_rows_without_weight_leave_the_means_undefined(case):
    values = fed(make(case), [*data(case, weighted=False), torch.zeros(ROWS)]).compute()
    assert all(
        value == 0 if key.endswith("sum") else math.isnan(value) for key, value in values.items()
    )


@every_case
@pytest.mark.parametrize("weighted", [False, True])
def test_a_state_is_a_copy_that_resumes_to_the_same_bits(case, weighted):
    batch = data(case, weighted=False) + [torch.linspace(0.1, 3, ROWS).double()] * weighted
    original, resumed = fed(make(case), batch, THIRDS[:2]), make(case)
    state = original.state_dict()
    fed(original, batch, THIRDS[2:])
    for _ in range(2):
        resumed.load_state_dict(state)
        assert fed(resumed, batch, THIRDS[2:]).compute() == original.compute()
    assert original.compute() == fed(make(case), batch, THIRDS).compute()


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_grad_modes_half_precision_and_reused_buffers(case, dtype):
    output, target = data(case, weighted=False)
    evaluator = make(case)
    for part, mode in zip(
        THIRDS, (torch.inference_mode, torch.enable_grad, torch.no_grad), strict=True
    ):
        with mode(), torch.autocast("cpu"):
            scores = output[part].to(dtype, copy=True).requires_grad_() * 1
            labels = target[part].clone()
            evaluator.update(scores, labels)
            scores.zero_(), labels.zero_()
    assert evaluator.compute() == approx(fed(make(case), (output, target)).compute(), rel=1e-12)


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"ctc"}))
@pytest.mark.parametrize("weighted", [False, True])
def test_update_never_reads_from_the_device(case, weighted):
    # A meta tensor has no values, so anything that would wait for an accelerator raises.
    output, *rest = data(case, weighted=weighted)
    evaluator = make(case)
    evaluator.load_state_dict(fed(make(case), (output, *rest)).state_dict())
    fed(evaluator, [tensor.to("meta") for tensor in (output, *rest)], THIRDS)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        evaluator.compute()


@pytest.fixture
def as_on_a_device(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("runner.evaluators.") and hasattr(module, "on_host"):
            monkeypatch.setattr(module, "on_host", lambda tensor: False)


@every_case
def test_the_device_path_gives_the_same_values(case, request):
    expected = fed(make(case), data(case), THIRDS).compute()
    request.getfixturevalue("as_on_a_device")
    assert fed(make(case), data(case), THIRDS).compute() == approx(expected, rel=1e-12)


@pytest.mark.parametrize("case", ["top3", "precision", "auc", "matrix", "error_multilabel"])
def test_a_bad_label_raises_at_once_on_the_cpu_and_in_compute_elsewhere(case, request):
    output, target = data(case, weighted=False)
    with pytest.raises(DataError, match="but got 77"):
        fed(make(case), (output, target)).update(output, torch.full_like(target, 77))
    request.getfixturevalue("as_on_a_device")
    flagged, loaded, merged = fed(make(case), (output, target + 77)), make(case), make(case)
    loaded.load_state_dict(fed(flagged, (output, target)).state_dict())
    merged.merge(loaded)
    with pytest.raises(DataError, match="expected"):
        merged.compute()
    merged.reset()
    assert fed(merged, (output, target)).compute() == fed(make(case), (output, target)).compute()


@pytest.mark.parametrize("case", ["error", "precision", "auc", "ap_classes", "matrix"])
def test_long_passes_that_empty_the_queue_and_fold_the_tally(case):
    batch = data(case, weighted=False)
    many = fed(make(case), batch, [slice(None)] * 800)
    assert many.compute() == approx(fed(make(case), batch).compute(), rel=1e-12)


@every_case
def test_one_row_still_counts_after_a_hundred_million(case):
    batch = data(case, weighted=False)
    evaluator = fed(make(case), batch)
    for _ in range(21):
        evaluator.merge(copy.deepcopy(evaluator))
        evaluator.state_dict()
    fed(evaluator, batch, [slice(0, 1)])
    weight = torch.full((ROWS,), 2.0**21)
    weight[0] += 1
    assert evaluator.compute() == approx(fed(make(case), (*batch, weight)).compute(), rel=1e-12)


def test_other_settings_and_layouts_are_refused():
    with pytest.raises(ConfigError, match="top_k=5.*top_k=1"):
        ClassificationError().merge(ClassificationError(5))
    with pytest.raises(ConfigError, match="bins=10"):
        LastColumnAUC().load_state_dict(LastColumnAUC(10).state_dict())
    with pytest.raises(ConfigError, match="LastColumnSum into Sum"):
        Sum().merge(LastColumnSum())
    three = fed(PrecisionRecall(), (torch.eye(3), torch.arange(3)))
    with pytest.raises(DataError, match="3 classes.*4 classes"):
        three.merge(fed(PrecisionRecall(), (torch.eye(4), torch.arange(4))))
    with pytest.raises(DataError, match="3 classes.*3 multi-label"):
        three.update(torch.eye(3), torch.eye(3))


class Largest(Evaluator):
    def __init__(self, scale=1):
        self.scale, self.names = scale, {"largest": None}
        self.reset()

    def reset(self):
        self.seen = []

    def update(self, output, target, weight=None):
        self.seen.append(output.max())

    def compute(self):
        return {"largest": max(self.seen) * self.scale}


def test_a_subclass_without_sums_or_super_init():
    evaluator, resumed = Largest(2), Largest(2)
    evaluator.update(torch.arange(4), None)
    resumed.load_state_dict(through_a_file(evaluator.state_dict()))
    assert (resumed.type, resumed.compute()) == ("largest", {"largest": 6.0})
    with pytest.raises(ConfigError, match="sums ="):
        evaluator.merge(resumed)
    evaluator.names = {"other": None}
    with pytest.raises(ConfigError, match=r"gave \['largest'\]"):
        evaluator.compute()


def test_a_subclass_gets_its_own_types_back():
    original, resumed = Largest(), Largest()
    original.counts, original.ids, original.array = collections.Counter("aab"), {4}, np.ones(2)
    resumed.counts, resumed.ids, resumed.array = collections.Counter("az"), set(), np.zeros(2)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert resumed.counts.most_common() == [("a", 2), ("b", 1)]
    assert resumed.ids == {4}
    assert resumed.array.tobytes() == np.ones(2).tobytes()


@pytest.mark.parametrize("narrow", [np.float32, torch.tensor, lambda x: np.float32([x])])
def test_add_widens(narrow):
    evaluator = MeanGap()
    evaluator.add(gap=narrow(1e8))
    evaluator.add(gap=narrow(1.0))
    assert evaluator.gap - 1e8 == 1


def test_extending_a_built_in_under_a_prefix():
    class Percent(ClassificationError):
        def compute(self):
            values = super().compute()
            return {**values, "accuracy": values["accuracy"] * 100}

    evaluator = fed(Percent(prefix="raw/"), (torch.eye(2), torch.arange(2)))
    assert evaluator.compute() == {"raw/error": 0, "raw/accuracy": 100}


@pytest.mark.needs("language", "vision")
def test_each_class_has_an_option_that_lists_its_defaults():
    options = {}
    for path in (p for folder in plugins.conf_folders() for p in folder.glob("evaluators/*.yaml")):
        assert path.read_text().startswith("# ")
        options[path.stem] = yaml.safe_load(path.read_text())[path.stem]
    for name in set(evaluators.__all__) - {"Evaluator"}:
        cls = getattr(evaluators, name)
        defaults = {
            key: "???" if argument.default is argument.empty else argument.default
            for key, argument in inspect.signature(cls).parameters.items()
            if argument.kind is not argument.VAR_KEYWORD
        }
        assert options.pop(cls.type) == {"_target_": f"runner.evaluators.{name}", **defaults}
    assert options == {}


@pytest.mark.needs("language", "vision")
@pytest.mark.slow
def test_importing_is_light():
    heavy = "{'sklearn', 'torchmetrics', 'rapidfuzz', 'scipy', 'sympy'}"
    code = f"import sys; from runner.evaluators import *; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
