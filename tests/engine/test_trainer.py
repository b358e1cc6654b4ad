import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import runner
from runner import Hook, Schedule, Trainer
from runner.errors import NonFiniteError
from runner.evaluators import ClassificationError
from runner.hooks import EarlyStop, Evaluate, Log
from runner.optim.fused import fastest
from runner.optim.schedulers import Cosine, OneCycle
from runner.tasks import Classification


def rows(n=50, seed=0):
    source = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 5, generator=source)
    return TensorDataset(x, x[:, :3].argmax(1))


def net(dropout=0.0):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


def trainer_for(model, **options):
    return Trainer(model, **{"device": "cpu"} | options)


def assert_same(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def steps_with(trainer, name):
    return [row["step"] for row in trainer.history if name in row]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.Adam, {"weight_decay": 0.1}),
        (torch.optim.SGD, {"lr": 0.1}),
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_the_weights_are_those_of_a_plain_loop(kind, settings):
    plain, ours = net(), net()
    optimizer = kind(plain.parameters(), fused=True, **settings)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        for x, y in DataLoader(rows(), 16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(plain(x), y).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
            optimizer.step()
        schedule.step()

    factory, settings = fastest(kind, ours, settings)
    assert factory is not kind
    optimizer = factory(ours.parameters(), **settings)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    trainer_for(
        ours, optimizer=optimizer, scheduler=schedule, scheduler_unit="epoch", clip_norm=0.3
    ).fit(DataLoader(rows(), 16), epochs=3)
    assert_same(ours, plain)


@pytest.mark.parametrize("rows_given", [48, 50, 41])
def test_accumulation_equals_the_big_batch(rows_given):
    big, small = net(), net()
    for model, size, accumulate in ((big, 24, 1), (small, 8, 3)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        trainer = trainer_for(model, optimizer=optimizer, accumulate=accumulate)
        trainer.fit(rows(rows_given), epochs=2, batch_size=size)
        assert trainer.counter.step == 2 * -(-rows_given // 24)
    assert_same(big, small, 1e-6)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(40, "step"), [40, 80, 100]),
        (Schedule(20, "step", 50), [50, 70, 90, 100]),
        (Schedule(50, "step"), [50, 100]),
        (Schedule(60, "minute"), [100]),
        (Schedule(1, "never"), []),
    ],
)
def test_when_evaluation_runs(schedule, expected, accumulate):
    trainer = trainer_for(net(), hooks=[Evaluate(schedule)], accumulate=accumulate)
    trainer.fit(rows(), rows(9, 1), steps=100, batch_size=4)
    assert steps_with(trainer, "val/loss") == expected


def test_how_often_one_evaluates_and_logs_never_changes_the_weights():
    class DrawsAlways(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x) / 10

    models = [nn.Sequential(DrawsAlways(), nn.BatchNorm1d(5), net(0.3)) for _ in range(2)]
    for model, schedule in zip(models, (Schedule(1, "step"), Schedule(1, "never")), strict=True):
        hooks = [Evaluate(schedule), Log(schedule)]
        trainer_for(model, hooks=hooks).fit(rows(), rows(9, 1), epochs=3, batch_size=10)
    assert_same(*models)


def test_the_seed_decides_the_bits_and_the_callers_stream_is_left_alone():
    models = [net(0.3) for _ in range(3)]
    for model, seed in zip(models, (5, 5, 6), strict=True):
        torch.rand(3)
        before = torch.get_rng_state()
        trainer_for(model, seed=seed).fit(rows(), epochs=2, batch_size=8)
        assert torch.equal(torch.get_rng_state(), before)
    assert_same(models[0], models[1])
    assert not torch.equal(models[0][0].weight, models[2][0].weight)


def test_the_order_of_events_is_by_stage_not_by_listing():
    seen = []

    def noting(name, **attributes):
        events = [event for event in vars(Hook) if event.startswith("on_") and event != "on_due"]
        methods = {e: lambda *_, e=e: seen.append(f"{name}.{e[3:]}") for e in events}
        return type(name, (Hook,), methods | attributes)()

    hooks = [noting("save", stage=runner.Stage.CHECKPOINT), noting("report")]
    trainer_for(net(), hooks=hooks).fit(rows(4), rows(4), epochs=1)
    assert [event for event in seen if event.startswith("report")] == [
        f"report.{event}"
        for event in (
            *("train_start", "epoch_start", "step_start", "before_update", "evaluation_start"),
            *("evaluation_end", "step_end", "epoch_end", "metrics", "train_end"),
        )
    ]
    assert seen.index("save.step_end") > seen.index("report.metrics")


def test_a_hook_that_stops_training_still_gets_a_last_evaluation():
    class Stopper(Hook):
        def on_due(self, trainer):
            trainer.stop()

    trainer = trainer_for(net(), hooks=[Stopper(Schedule(3, "step"))])
    trainer.fit(rows(), rows(9), epochs=5, batch_size=5)
    assert (trainer.status, steps_with(trainer, "val/loss")) == ("early_stopped", [3])


@pytest.mark.parametrize(
    ("options", "evaluations"),
    [
        ({"patience": 2}, 6),
        ({"patience": 2, "min_delta": 0.5}, 3),
        ({"patience": 3, "baseline": 1}, 3),
    ],
)
def test_patience_counts_evaluations(options, evaluations):
    values = iter([5.0, 4.9, 4.95, 4.8, 4.8, 4.9, 1.0])

    class Scripted(Classification):
        def evaluate_batch(self, model, batch):
            return torch.tensor(next(values))

    hooks = [Evaluate(Schedule(4, "step")), EarlyStop(**options)]
    trainer = trainer_for(net(), task=Scripted(), hooks=hooks)
    trainer.fit(rows(), rows(3), steps=100, batch_size=5)
    assert (trainer.status, trainer.counter.step) == ("early_stopped", 4 * evaluations)


def test_the_monitor_and_plateau_take_the_metrics_own_direction():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    trainer = trainer_for(
        model,
        optimizer=optimizer,
        scheduler=plateau,
        evaluators=[ClassificationError()],
        monitor="val/accuracy",
    )
    trainer.fit(rows(), rows(40, 1), epochs=8, batch_size=5)
    accuracies = [row["val/accuracy"] for row in trainer.history if "val/accuracy" in row]
    assert trainer.monitor.best_value == plateau.best == max(accuracies) > accuracies[0]


def test_logged_and_validation_losses_are_means_over_rows():
    model, data = net(), rows(23)
    expected = nn.functional.cross_entropy(model(data.tensors[0]), data.tensors[1]).item()
    trainer = trainer_for(model, optimizer=torch.optim.SGD(model.parameters(), lr=0))
    metrics = trainer.fit(data, data, epochs=1, batch_size=10)
    assert metrics["train/loss"] == pytest.approx(expected)
    assert metrics["val/loss"] == pytest.approx(expected)
    assert trainer.evaluate(DataLoader(data, 7))["val/loss"] == pytest.approx(expected)


def test_a_step_that_does_not_log_reads_nothing_from_the_device(monkeypatch):
    reads = []
    for name in ("item", "tolist", "numpy", "__float__", "__bool__", "__int__"):
        original = getattr(torch.Tensor, name)

        def noted(tensor, original=original, **options):
            reads.append(trainer.counter.step)
            return original(tensor, **options)

        monkeypatch.setattr(torch.Tensor, name, noted)
    trainer = trainer_for(net(), hooks=[Log(Schedule(5, "step"))], clip_norm=1.0, accumulate=2)
    trainer.fit(rows(), steps=12, batch_size=2)
    assert set(reads) - {0} == {5, 10, 12}  # The model's trial comes before the first step.


def test_a_non_finite_loss_is_traced_to_its_step():
    class Breaks(Classification):
        def fit_batch(self, model, batch):
            result = super().fit_batch(model, batch)
            return result.loss * (torch.inf if self.counter.next_step == 7 else 1)

    trainer = trainer_for(net(), task=Breaks())
    with pytest.raises(NonFiniteError, match="inf at step 7"):
        trainer.fit(rows(), steps=600)
    assert (trainer.status, trainer.counter.step) == ("failed", 50)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_learns_and_overflow_is_routine(precision):
    model = net()
    kinds = set()
    model[0].register_forward_hook(lambda _, __, output: kinds.add(output.dtype))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    trainer = trainer_for(model, optimizer=optimizer, precision=precision, clip_norm=5.0)
    if precision == "fp16":
        trainer.step.gradients.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    assert trainer.fit(rows(), rows(), epochs=30, batch_size=10)["val/loss"] < 0.2
    assert kinds == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert precision == "bf16" or trainer.step.gradients.scaler.get_scale() < 2.0**30


def test_compiling_wraps_the_training_pass_and_keeps_plain_keys(monkeypatch):
    graphs, real = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend=backend))
    compiled, plain = net(), net()
    trainer_for(compiled, compile=True).fit(rows(32), epochs=2)
    trainer_for(plain).fit(rows(32), epochs=2)
    assert graphs
    assert_same(compiled, plain)


class Empty(IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize("as_validation", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(8, 5),
        lambda: [torch.zeros(8, 5), torch.zeros(8)],
        lambda: iter(DataLoader(rows())),
        lambda: (batch for batch in DataLoader(rows())),
        lambda: rows(0),
        lambda: DataLoader(rows(0)),
        lambda: DataLoader(Empty()),
        list,
        Empty,
    ],
)
def test_unusable_data_is_refused_before_the_first_step(make, as_validation):
    model = net()
    data = (rows(), make()) if as_validation else (make(),)
    with pytest.raises(ValueError, match="val data" if as_validation else "train data"):
        trainer_for(model).fit(*data, epochs=1)
    assert_same(model, net())


@pytest.mark.parametrize("budget", [{}, {"epochs": 1, "steps": 1}, {"epochs": 0}, {"steps": 1.5}])
def test_the_budget_is_one_positive_number(budget):
    with pytest.raises(ValueError, match="epochs|steps"):
        trainer_for(net()).fit(rows(), **budget)


def test_every_form_of_the_same_data_gives_the_same_bits():
    x, y = rows(48).tensors

    class Dicts(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return {"image": x[index], "label": y[index], "file": "name.png"}

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    batches = list(zip(x.split(16), y.split(16), strict=True))
    forms = [rows(48), Dicts(), Stream(), DataLoader(Stream(), 16), batches]
    models = [net(0.2) for _ in forms]
    for model, data in zip(models, forms, strict=True):
        trainer = trainer_for(model)
        loading = {} if isinstance(data, DataLoader) else {"batch_size": 16, "shuffle": False}
        trainer.fit(data, data, epochs=2, **loading)
        assert steps_with(trainer, "val/loss") == [3, 6]
        assert_same(model, models[0])


def test_a_batch_size_beside_a_data_loader_is_not_ignored():
    with pytest.raises(ValueError, match="batch_size would have no effect"):
        trainer_for(net()).fit(DataLoader(rows()), epochs=1, batch_size=8)


def test_an_event_with_other_arguments_is_refused_before_training():
    class Mine(Hook):
        def on_metrics(self, trainer): ...

    with pytest.raises(ValueError, match=r"def on_metrics\(self, trainer, row\)"):
        trainer_for(net(), hooks=[Mine()])


def test_a_misspelt_event_is_refused():
    class Mine(Hook):
        def on_epoch_ended(self, trainer): ...

    with pytest.raises(ValueError, match="Did you mean 'on_epoch_end'"):
        trainer_for(net(), hooks=[Mine()])


def test_two_hooks_of_one_class_keep_their_own_state():
    hooks = [EarlyStop(min_delta=9), EarlyStop()]
    trainer = trainer_for(net(), hooks=hooks)
    trainer.fit(rows(), rows(), epochs=3)
    fresh = [EarlyStop(min_delta=9), EarlyStop()]
    trainer_for(net(), hooks=fresh).fit(rows(), rows(), epochs=3, resume=trainer.state_dict())
    assert [hook.waited for hook in fresh] == [2, 0]


def rates(make, steps):
    optimizer = torch.optim.SGD(net().parameters(), lr=1.0)
    scheduler, found = make(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def test_cosine_warms_up_then_follows_torchs_curve():
    reference = rates(lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 16, 0.1), 16)
    for warmup in (4, 0.2):
        found = rates(lambda o, w=warmup: Cosine(o, 20, w, min_lr=0.1), 20)
        assert found == pytest.approx([0.25, 0.5, 0.75, 1.0, *reference])


@pytest.mark.parametrize("steps", [1, 2, 3, 10, 50])
def test_one_cycle_stays_within_its_peak_for_any_budget(steps):
    found = rates(lambda optimizer: OneCycle(optimizer, steps, warmup=0.1), steps + 2)
    assert found[0] == pytest.approx(1 / 25)
    assert all(0 < rate <= 1 for rate in found)


def test_ema_is_torchs_average_and_is_what_gets_evaluated():
    model = net()
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    reference = torch.optim.swa_utils.AveragedModel(copy.deepcopy(model), multi_avg_fn=average)

    class Follow(Hook):
        def on_step_end(self, trainer):
            reference.update_parameters(model)

    trainer = trainer_for(model, task=Classification(ema=0.8), hooks=[Follow()])
    metrics = trainer.fit(rows(), rows(9, 1), epochs=2, batch_size=5)
    assert_same(trainer.task.val_model.module, reference.module, 1e-7)
    x, y = rows(9, 1).tensors
    assert metrics["val/loss"] == pytest.approx(nn.functional.cross_entropy(reference(x), y).item())


def test_a_state_dict_of_format_1_resumes():
    def train(epochs, resume=None):
        trainer = trainer_for(net(), precision="fp16")
        trainer.fit(rows(), epochs=epochs, resume=resume)
        return trainer

    old = train(1).state_dict()
    step = old.pop("step")
    old["updater"] = step["optimizers"]["default"] | {"scaler": step["scaler"]}
    resumed, unbroken = train(2, old).state_dict(), train(2).state_dict()
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
    assert resumed["step"]["scaler"] == unbroken["step"]["scaler"]


def test_the_fast_optimizers_call_step_hooks():
    trainer, calls = trainer_for(net()), []
    trainer.optimizer.register_step_pre_hook(lambda *_: calls.append("own"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("all")):
        trainer.fit(rows(), steps=2)
    assert calls == ["own", "all"] * 2
