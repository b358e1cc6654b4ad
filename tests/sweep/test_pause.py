from pathlib import Path

import pytest

import runner
from runner.config import compose
from runner.display.output import Output
from runner.experiment import lifecycle
from runner.sweep.pause import Pause, PausePoint


@pytest.mark.parametrize("more", ["seed=0", "hooks.checkpoint=null"])
@pytest.mark.slow
def test_a_paused_run_goes_on_to_the_same_bits(toy, more):
    words = ["scheduler=cosine", "split.test=0.1", "hooks.log.every=3", "trainer.epochs=5", more]
    alone, output, folder = runner.train(words, quiet=True), Output(quiet=True), Path("r")
    hooks = {"_pause": Pause(PausePoint(), folder)}
    result = lifecycle.train(compose([*words, "run.dir=r"]), output, hooks)
    assert (result.status, result.steps, result.exit_code) == ("paused", 2, 0)
    for point, status, steps in [
        (PausePoint(evaluations=2), "paused", 4),
        (PausePoint(evaluations=3), "paused", 6),
        (PausePoint(progress=0.7), "paused", 8),
        (PausePoint(progress=0.9), "finished", 10),
    ]:
        result = lifecycle.resume("r", [], output, hooks={"_pause": Pause(point, folder)})
        assert (result.status, result.steps) == (status, steps)
    assert toy.weights("r") == toy.weights(alone.dir)
    assert toy.rows("r") == toy.rows(alone.dir)
