"""`trainer.micro_batch`. The oracle is a plain loop on whole batches, in float64."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner import BatchResult, Task
from runner.common.failures import is_out_of_memory, summarise
from runner.evaluators import ClassificationError, Evaluator
from runner.tasks import Classification

DRAWS = torch.Generator().manual_seed(0)
X = torch.randn(66, 4, dtype=torch.float64, generator=DRAWS)
Y = torch.randint(3, (66,), generator=DRAWS)
BATCHES = list(zip(X.split(22), Y.split(22), strict=True))
WEIGHTS = torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64)


def no_memory(*_):
    raise torch.OutOfMemoryError("Tried to allocate 2 GiB")


class Net(nn.Module):
    """Runs out of memory above `fits` rows: late in the forward pass, or half way back."""

    def __init__(self, fits=99, where="forward", middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.fits, self.where, self.middle = fits, where, middle or nn.Tanh()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.double()

    def forward(self, x):
        self.hidden = (hidden := self.middle(self.first(x))).detach()
        if len(x) > self.fits and self.where == "forward":
            no_memory()
        if len(x) > self.fits and hidden.requires_grad:
            hidden.register_hook(no_memory)
        return self.last(hidden)


def train(model, task=None, batches=BATCHES, val=BATCHES, **settings):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    trainer = runner.Trainer(model, task=task, optimizer=optimizer, device="cpu", **settings)
    trainer.fit(batches, val, epochs=2)
    return trainer


def plain(loss, batches=BATCHES):
    optimizer = torch.optim.SGD((model := Net()).parameters(), lr=0.5)
    for x, y in batches * 2:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


def assert_same(model, other, tolerance=1e-12):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def refusal(*arguments, **settings):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(*arguments, **settings)
    return summarise(caught.value)


class Own(Task):
    def __init__(self, loss_of):
        super().__init__()
        self.loss_of = loss_of

    def fit_batch(self, model, batch):
        return self.loss_of(self, model(batch[0]), batch[1])


@pytest.mark.parametrize(("where", "fits"), [("forward", 7), ("backward", 3), ("backward", 1)])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_gradient_and_the_scores_are_the_whole_batchs(where, fits, accumulate, reduction):
    loss = nn.CrossEntropyLoss(WEIGHTS / 50, reduction=reduction)
    # With a short batch first, its gradients and scores are there when memory runs out.
    batches = [(X[:2], Y[:2]), (X[2:25], Y[2:25]), (X[25:], Y[25:])]
    split, whole = (
        train(net, Classification(loss, evaluate_training=True), batches, **how)
        for net in (Net(fits, where), Net())
        for how in [{"accumulate": accumulate, "evaluators": [ClassificationError()]}]
    )
    assert_same(split.model, plain(loss, batches if accumulate == 1 else [(X, Y)]))
    assert {"train/accuracy", "val/accuracy"} < whole.metrics.keys()
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-6)


def test_a_given_size_is_never_exceeded():
    assert_same(train(Net(5), micro_batch=5).model, plain(F.cross_entropy))
    assert "lower trainer.micro_batch" in refusal(Net(5), micro_batch=6)


def test_only_the_update_that_failed_is_repeated():
    class Twice(Task):
        def fit_step(self, model, step):
            for fits in (99, 7):
                model.fits = fits
                step.update("default", lambda batch: F.cross_entropy(model(batch[0]), batch[1]))

    found = train(Net(where="backward"), Twice(), val=None).model
    assert_same(found, plain(F.cross_entropy, [each for each in BATCHES for _ in range(2)]))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.3, batch_first=True)

    def forward(self, x):
        x = self.attention(x.reshape(len(x), 4, 2)).flatten(1)
        return F.dropout(x + torch.randn_like(x) * (torch.rand(len(x), 1) < 0.9), 0.5)


def test_a_failed_attempt_and_its_trial_draw_nothing():
    torch.manual_seed(1)
    noisy = Noisy()
    halved = train(Net(7, "backward", copy.deepcopy(noisy)))
    assert_same(halved.model, train(Net(middle=noisy), micro_batch=6, val=None).model, 0)


def test_the_failed_pass_is_freed_before_the_next():
    alive = []

    class Watching(Net):
        def forward(self, x):
            if len(x) > self.fits:
                alive.append(weakref.ref(large := x.clone()))
                assert large is not None
            else:
                assert not any(each() is not None for each in alive)
            return super().forward(x)

    train(Watching(7))
    assert alive


def contrastive(task, output, y):
    output = task.whole_batch({"output": output})["output"] if task.joins else output
    return (output @ output.T).logsumexp(1).mean()


def test_a_loss_across_rows_is_split_if_it_asks_for_the_whole_batch():
    (task := Own(contrastive)).joins = True
    expected = plain(lambda output, _: (output @ output.T).logsumexp(1).mean())
    assert_same(train(Net(7), task, val=None).model, expected)
    assert "may change evaluation" in refusal(Net(7), task)
    task.joins = False
    assert "the loss differs between 6 rows and their halves" in refusal(Net(7), task)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return x


class Normalised(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient / gradient.norm())


class Experts(nn.Identity):
    router_aux_loss_coef, config = 0.001, SimpleNamespace(output_router_logits=True)


def carrying(task, output, y):
    task.carried = output
    return F.cross_entropy(output, y)


@pytest.mark.parametrize(
    ("middle", "loss_of", "cause"),
    [
        (nn.BatchNorm1d(8), None, "model.middle is a batch norm"),
        (Experts(), None, "balances its experts"),
        (Centred(), None, "the loss differs"),
        (Counting(), None, "each pass changes model.middle.calls"),
        (None, lambda _, out, y: F.cross_entropy(out, y, reduction="sum"), "the loss differs"),
        (None, lambda _, out, y: F.cross_entropy(out, y, WEIGHTS), "the loss differs"),
        (None, lambda _, out, y: F.cross_entropy(Normalised.apply(out), y), "gradient differs"),
        (None, lambda _, out, y: F.mse_loss(out, out[torch.randperm(len(y))] + 1), "differs"),
        (None, carrying, "carries state"),
    ],
)
def test_where_splitting_would_change_the_result_the_run_stops(middle, loss_of, cause):
    message = refusal(Net(7, middle=middle), loss_of and Own(loss_of), val=None)
    assert cause in message and "Lower loader.batch_size" in message and "split_batch" in message


@pytest.mark.parametrize(("precision", "size"), [("fp32", 11), ("bf16", 11), ("bf16", 1)])
def test_a_small_term_across_rows_is_noticed_and_rounding_is_not(precision, size):
    def run(term):
        task = Own(lambda _, out, y: F.cross_entropy(out, y) + out.abs().mean() + term(out))
        batches = [(x.float(), y) for x, y in BATCHES]
        return train(Net().float(), task, batches, None, micro_batch=size, precision=precision)

    assert run(lambda out: 0.01 * out.softmax(1).square().mean()).counter.finished
    with pytest.raises(runner.errors.UserError, match="across rows"):  # As experts are balanced.
        run(lambda out: 0.01 * out.softmax(1).mean(0).square().sum())


def test_a_term_that_joins_in_a_later_epoch_is_noticed():
    task = Own(lambda task, out, y: F.cross_entropy(out, y) + task.counter.epoch * out.std())
    with pytest.raises(runner.errors.UserError, match="across rows"):
        train(Net(7), task, val=None)


def test_without_room_for_two_rows_only_evaluation_goes_on():
    assert "no two rows fit" in refusal(Net(1, middle=Centred()), val=None)
    tight, roomy = (runner.Trainer(Net(n), device="cpu").evaluate(BATCHES) for n in (1, 99))
    assert tight == pytest.approx(roomy)


def test_what_an_evaluation_collects_for_each_batch_stops_it():
    class Listing(Task):
        def __init__(self, pick):
            super().__init__()
            self.pick, self.found = pick, []

        def evaluate_batch(self, model, batch):
            result = super().evaluate_batch(model, batch)
            self.found.append(self.pick(result))
            return result

        def finish_evaluation(self):
            return {"mean": torch.cat(self.found).mean()}

    class ByBatch(Evaluator):
        names, sums = {"mean": "min"}, ("total", "count")

        def reset(self):
            self.total = self.count = 0

        def update(self, output, target, weight=None):
            self.total, self.count = self.total + float(output.mean()), self.count + 1

        def compute(self):
            return {"mean": self.total / self.count}

    def score(fits, pick):
        return runner.Trainer(Net(fits), task=Listing(pick), device="cpu").evaluate(BATCHES)

    assert score(7, lambda e: e.output) == pytest.approx(score(99, lambda e: e.output))
    assert "task.found differs" in refusal(Net(7), Listing(lambda each: each.loss[None]))
    assert "evaluators.by_batch differs" in refusal(Net(7), evaluators=[ByBatch()])


def test_batch_norm_is_split_when_frozen_or_allowed():
    norm = nn.BatchNorm1d(8)
    frozen = train(Net(7, middle=norm), frozen=[norm]).model
    assert_same(frozen, train(Net(middle=(other := nn.BatchNorm1d(8))), frozen=[other]).model)
    with pytest.raises(runner.errors.UserError, match="is a batch norm"):
        train(Net(middle=nn.BatchNorm1d(8)), micro_batch=11)
    with runner.allow("split_batch"):
        assert train(Net(middle=nn.BatchNorm1d(8)), micro_batch=11).counter.finished


class Ragged(Task):
    def fit_batch(self, model, batch):
        y, x = batch.pop("y"), torch.stack([each.sum(0) for each in batch["x"]])
        assert len(batch["names"]) == len(y)
        return BatchResult(F.cross_entropy(model(x), y, WEIGHTS), count=WEIGHTS[y].sum())


def test_lists_are_cut_and_popped_keys_return():
    class Fresh:
        def __iter__(self):
            for x, y in BATCHES:
                rows = [F.pad(row[None], (0, 0, 0, n)) for n, row in enumerate(x)]
                yield {"x": rows, "y": y, "names": ["a"] * len(y)}

    found = train(Net(7), Ragged(), Fresh(), None).model
    assert_same(found, plain(nn.CrossEntropyLoss(WEIGHTS)))


def test_what_cannot_be_repeated_says_why():
    class InPlace(Task):
        def fit_batch(self, model, batch):
            return F.cross_entropy(model(batch[0].div_(2)), batch[1])

    assert "had changed the batch" in refusal(Net(7), InPlace(), copy.deepcopy(BATCHES), None)
    assert "Not even one row fits" in refusal(Net(0))
    packed = [(x, y, y, torch.zeros(2, 5)) for x, y in BATCHES]
    task = Own(lambda _, output, y: F.cross_entropy(output, y))
    assert "can't be cut into passes" in refusal(Net(7), task, packed, None)


class Collecting(Task):
    class Rows:
        count = 0

    def __init__(self, is_early=False):
        super().__init__()
        self.is_early, self.rows = is_early, self.Rows()

    def evaluate_batch(self, model, batch):
        self.rows.count += len(batch[0]) * self.is_early
        result = super().evaluate_batch(model, batch)
        self.rows.count += len(batch[0]) * (not self.is_early)
        return result

    def finish_evaluation(self):
        count, self.rows.count = self.rows.count, 0
        return {"rows": count}


def test_an_evaluation_counts_each_row_once():
    def score(model, task=None, *evaluators):
        trainer = runner.Trainer(model, task=task, evaluators=evaluators, device="cpu")
        return trainer.evaluate([(X[:3], Y[:3]), (X[3:], Y[3:])])

    class Hungry(ClassificationError):
        def update(self, output, target, weight=None):
            super().update(output, target, weight)
            if len(target) > 7:
                no_memory()

    assert score(Net(7), Collecting())["val/rows"] == 66
    assert score(Net(), None, Hungry()) == pytest.approx(score(Net(), None, ClassificationError()))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        score(Net(7), Collecting(is_early=True))
    assert "had changed task.rows" in summarise(caught.value)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 17 GB)",
        "Invalid buffer size: 20.00 GB",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
        "std::bad_alloc",
    ],
)
def test_each_allocators_words_are_known(message):
    assert is_out_of_memory(RuntimeError(message))
