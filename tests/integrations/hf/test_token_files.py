"""`data=tokens` with a model of transformers."""

import shutil

import numpy as np
import pytest
import torch

import runner
from runner.errors import ConfigError, DataError

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(0, 50, 161)
DATA = ["data=tokens", "data.path=a.npy", "data.val_path=b.npy", "trainer.steps=2"]


@pytest.fixture
def words(tiny):
    np.save("a.npy", IDS[::-1])
    np.save("b.npy", IDS)
    return [*DATA, *tiny("gpt2")]


@pytest.mark.needs("language")
def test_the_loss_and_the_continuation_are_the_models_own(words, train, predict):
    result = train(*words, "data.context=16")
    shutil.rmtree("gpt2")
    model, rows = runner.load("run").model, torch.tensor(IDS).unfold(0, 17, 16)
    assert result.metrics["val/loss"] == pytest.approx(model(rows, labels=rows).loss.item())
    np.save("prompt.npy", prompt := [4, 299])  # An id of the model's that the files don't have.
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=3, eos_token_id=None)
    [row] = predict("prompt.npy", "task.generate.max_new_tokens=3")
    assert row["prediction"] == ids[0, 2:].tolist()


@pytest.mark.needs("language")
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "only 64 positions"),
        (["model.config.n_positions=8", "data.context=16"], "only 8 positions"),
        (["model.config.vocab_size=40", "data.context=16"], "only 40 ids"),
        (["data.vocabulary=5000", "data.context=16"], "model.config.vocab_size=5000"),
    ],
)
def test_data_that_the_model_has_no_room_for_is_refused(words, train, more, message):
    with pytest.raises((ConfigError, DataError), match=message):
        train(*words, *more)
