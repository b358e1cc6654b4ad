import json

import numpy as np
import pytest
import torch

import runner
from runner.domains.language.gpt import GPT
from runner.domains.language.sequences import prompt_batches
from runner.domains.language.tasks import Generation
from runner.errors import ConfigError, DataError
from runner.tasks import Language

PROMPTS = [[3], [1, 4, 1, 5], [9, 2, 6, 5, 3, 5]]


@pytest.fixture
def model():
    torch.manual_seed(0)
    made = GPT(11, 6, width=8, heads=2, tie_head=False).eval().requires_grad_(False)
    for weight in made.parameters():
        weight.normal_()
    return made


def continued(model, batch_size, **options):
    torch.manual_seed(0)
    decoder = Language(generate={"max_new_tokens": 9, **options}).make_decoder()
    batches = prompt_batches([(np.array(ids), ids) for ids in PROMPTS], 6, batch_size)
    return np.concatenate([decoder.run_model(model, batch.values) for batch in batches]).tolist()


def test_a_batch_of_prompts_goes_on_as_each_does_in_a_plain_loop(model):
    expected = [list(ids) for ids in PROMPTS]
    for ids in expected * 9:
        ids.append(model(torch.tensor([ids[-6:]]))[0, -1].argmax().item())
    assert continued(model, 3) == [ids[-9:] for ids in expected]
    assert continued(model, 3, top_k=1) == continued(model, 3)
    assert continued(model, 3, temperature=3) == continued(model, 1, temperature=3)
    assert continued(model, 3, temperature=3) != continued(model, 3, temperature=3, do_sample=False)


def test_a_model_that_gives_nan_continues_nothing(model):
    model.head.weight.fill_(torch.nan)
    assert np.isnan(continued(model, 3, do_sample=True)).all()


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"do_sample": True}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_k": 99, "top_p": 0.6}, [0, 4, 0, 3]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(options, odds):
    logits, draws = torch.tensor([[1.0, 4, 2, 3]]).log().expand(1000, 4), torch.arange(1000) / 1000
    counts = Generation.of(options).choose(logits, draws).bincount(minlength=4)
    assert counts.tolist() == pytest.approx([1000 * each / sum(odds) for each in odds], abs=2)


@pytest.mark.parametrize(
    "options", [{"topk": 3}, {"temperature": 0}, {"top_p": 2}, {"max_new_tokens": 0}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ConfigError, match=f"task.generate.{next(iter(options))}"):
        Language(generate=options)


@pytest.mark.slow
def test_the_experiment_learns_a_text_resumes_and_continues_prompts(project, own, monkeypatch):
    project.write("book.txt", "to be, or not\n" * 40)
    words = ["experiment=shakespeare", "data.path=book.txt", "data.context=16", "model.width=16"]
    words += ["trainer.steps=60", "optimizer.lr=0.03", "hooks.trouble._target_=own.Trouble"]
    runner.train([*words, "run.dir=whole"], quiet=True)
    monkeypatch.setenv("AT", "30")
    with pytest.raises(KeyboardInterrupt):
        runner.train([*words, "run.dir=run"], quiet=True)
    runner.resume("run", quiet=True)
    assert project.weights("run") == project.weights("whole")

    def predict(name, text, *options):
        runner.predict("run", project.write(name, text), "out.jsonl", list(options), quiet=True)
        return list(map(json.loads, (project.path / "out.jsonl").read_text().splitlines()))

    greedy = ("task.generate.do_sample=false", "task.generate.max_new_tokens=12")
    assert predict("a.txt", "or not\nto", *greedy) == [
        {"prompt": "or not\nto", "prediction": " be, or not\n"}
    ]
    found = predict("a.csv", 'prompt\n"be, "\n"to be, or not\r\nto be"\n', *greedy)
    assert [row["prediction"] for row in found] == ["or not\nto be", ", or not\nto "]
    in_memory = runner.load("run", list(greedy)).predict([{"prompt": "be, "}])
    assert in_memory == [{"prompt": "be, ", "prediction": "or not\nto be"}]
    hot = ("task.generate.temperature=5", "task.generate.max_new_tokens=20")
    first, again, other = (predict("a.txt", "to", *hot, f"seed={seed}") for seed in (0, 0, 1))
    assert first == again != other
    assert predict("a.txt", "to b", "task.generate=null")[0]["prediction"] == "e"
    with pytest.raises(DataError, match="line 2: the training text lacks 'Z'"):
        predict("a.jsonl", '{"prompt": "to"}\n{"prompt": "Zo"}')
