import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pyarrow import parquet

import runner
from runner.errors import DataError, RunnerWarning, UserError

TABLE = ("data=table", "data.path=t.csv")
HOSTILE = ["=1+1", "-5", "@sum"]


def train(*words):
    return runner.train(["run.dir=run", "trainer.epochs=2", *words], quiet=True)


def predict(source, *words, output="p.jsonl"):
    runner.predict("run", source, output, words, quiet=True)
    if output.endswith(".parquet"):
        return parquet.read_table(output).to_pylist()
    with Path(output).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if output.endswith(".csv") else map(json.loads, file))


def write_csv(name, columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_table_from_a_moved_run_alone(project, monkeypatch):
    x = np.random.default_rng(0).normal(size=300).round(3)
    labels = [HOSTILE[n] for n in np.digitize(x, [-0.5, 0.5])]
    colour = ["red", "blue"] * 150
    write_csv("t.csv", {"=id": range(300), "x": x, "colour": colour, "y": labels})
    monkeypatch.setenv("TABLE_FOLDER", str(project.path))
    train(
        *("data=table", "data.path=${oc.env:TABLE_FOLDER}/t.csv", "data.target=y"),
        *("data.drop=['=id']", "optimizer.lr=0.05", "trainer.epochs=10"),
    )
    Path("t.csv").unlink()
    shutil.move("run", "elsewhere")
    ids = ["=cmd()", " +x", "-7.5", "-7+1", 'a,"b"\nc']
    new = {"colour": ["red", "green", "blue", "red", "red"], "X": [2, -2, 0, 2, -2], "=id": ids}
    write_csv("new.csv", new)
    done = project.run("predict", "elsewhere", "new.csv", "-o", "out/p.csv", "--json")
    assert done.json["rows"] == 5
    assert "'green'" in done.err
    with Path("out/p.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prediction"] for row in rows] == ["'@sum", "'=1+1", "-5", "'@sum", "'=1+1"]
    assert [row["'=id"] for row in rows] == ["'=cmd()", "'+x", "-7.5", "'-7+1", ids[4]]
    for row in rows:
        assert sum(float(row[f"probability_{label}"]) for label in HOSTILE) == pytest.approx(1)


@pytest.mark.needs("tables")
def test_formats_agree_over_many_blocks(project, monkeypatch):
    monkeypatch.setattr("runner.inference.predict._BLOCK_VALUES", 100)
    x = np.random.default_rng(0).normal(size=(200, 2))
    write_csv("t.csv", {"a": x[:, 0], "b": x[:, 1], "y": np.where(x.sum(1) > 0, 10, -3)})
    result = train(*TABLE, "data.target=y", "data.val_path=t.csv")
    lines, columns, texts = (
        predict("t.csv", "loader.batch_size=7", output=f"p.{suffix}")
        for suffix in ("jsonl", "parquet", "csv")
    )
    assert [row["row"] for row in lines] == list(range(1, 201))
    right = np.array([row["prediction"] for row in lines]) == np.where(x.sum(1) > 0, 10, -3)
    assert right.mean() == pytest.approx(result.metrics["val/accuracy"])
    for line, stored, text in zip(lines, columns, texts, strict=True):
        assert line == pytest.approx(stored)
        assert line == {name: json.loads(cell) for name, cell in text.items()}


@pytest.mark.needs("tables")
def test_several_targets_in_their_units(project):
    x = np.random.default_rng(0).normal(size=(400, 2))
    write_csv(
        "t.csv", {"a": x[:, 0], "b": x[:, 1], "p": 1000 + 50 * x.sum(1), "q": x @ [1, -1] - 9}
    )
    train(*TABLE, "data.target=[p,q]", "task=regression", "optimizer.lr=0.02", "trainer.epochs=8")
    write_csv("new.csv", {"a": [1], "b": [0]})
    (row,) = predict("new.csv")
    assert row["prediction"] == [row["prediction_p"], row["prediction_q"]]
    assert row["prediction"] == pytest.approx([1050, -8], rel=0.02)


@pytest.mark.needs("tables")
def test_multilabel(project):
    x = np.random.default_rng(0).normal(size=(300, 2))
    write_csv("t.csv", {"a": x[:, 0], "b": x[:, 1], "p": x.sum(1) > 0, "q": x[:, 0] > x[:, 1]})
    train(*TABLE, "data.target=[p,q]", "task=multilabel", "optimizer.lr=0.05")
    write_csv("new.csv", {"a": [-3, 3, 0], "b": [0, 0, 3]})
    for output in ("p.jsonl", "p.parquet"):
        rows = predict("new.csv", output=output)
        assert [row["prediction"] for row in rows] == [[], ["p", "q"], ["p"]]


@pytest.mark.needs("vision")
@pytest.mark.slow
def test_ctc_gives_the_strings_that_the_evaluator_scored(project):
    from runner.domains.vision.strips import _join, draw_sources

    train("data=digit_sequences", "data.strips=1500", "data.longest=2", "optimizer.lr=0.01")
    images, digits = _join(dict(draw_sources({}, 1500, 2, 2))["val"])
    np.save("strips.npy", images.numpy())
    found = [row["prediction"] for row in predict("strips.npy")]
    wrong = np.mean(
        [text != f"{a}{b}" for text, (a, b) in zip(found, digits.tolist(), strict=True)]
    )
    scored = runner.evaluate("run", quiet=True).metrics
    assert wrong < 0.9
    assert wrong == pytest.approx(scored["val/sequence_error"])


@pytest.mark.needs("language")
def test_language_gives_the_next_character(project):
    project.write("t.txt", "abc=" * 300)
    train("data=text", "data.path=t.txt", "data.context=5", "optimizer.lr=0.01", "model.depth=1")
    project.write("new.txt", "abc=abc")
    rows = predict("new.txt")
    assert [(row["text"], row["prediction"]) for row in rows] == [("abc=a", "b"), ("bc", "=")]


@pytest.mark.needs("vision")
def test_images(project):
    for name, shade in (("dark", 30), ("light", 220)):
        Path("pics", name).mkdir(parents=True)
        for number in range(10):
            Image.new("L", (8, 8), shade + number).save(f"pics/{name}/{number}.png")
    train("data=images", "data.path=pics", "trainer.epochs=8")
    rows = predict("pics")
    assert [row["file"] for row in rows[:2]] == ["dark/0.png", "dark/1.png"]
    assert [row["prediction"] for row in rows] == ["dark"] * 10 + ["light"] * 10


@pytest.mark.parametrize("header", ["", ",".join(f"p{n}" for n in range(64)), "numbered"])
def test_bundled_data_takes_arrays_or_plain_numbers(project, header):
    from runner.data.bundled import digit_images

    train("trainer.epochs=1")
    images = digit_images()[0][:9]
    np.save("x.npy", images)
    header = ",".join(map(str, range(64))) if header == "numbered" else header
    np.savetxt("x.csv", images.reshape(9, 64), "%d", ",", header=header, comments="")
    by_array, by_table = predict("x.npy"), predict("x.csv")
    assert [row | {"row": row["row"] + 1} for row in by_array] == by_table
    np.savetxt("x.csv", np.ones((2, 65)), "%d", ",")
    with pytest.raises(DataError, match="65 columns, but a sample is 64 numbers"):
        predict("x.csv")


def test_own_dataset_with_several_inputs(project):
    project.write(
        "own.py",
        """
import torch
def pairs():
    return [{"left": torch.randn(3), "ids": torch.tensor(n % 4), "label": n % 2} for n in range(40)]
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = torch.nn.Linear(3, 2), torch.nn.Embedding(4, 2)
    def forward(self, ids, left):
        return self.linear(left) + self.table(ids)
""",
    )
    train("data._target_=own.pairs", "model._target_=own.Net")
    import own
    from safetensors.torch import load_file

    model, left, ids = own.Net(), torch.randn(5, 3), torch.arange(5) % 4
    model.load_state_dict(load_file("run/weights/best.safetensors"))
    np.savez("new.npz", left=left.double().numpy(), ids=ids.numpy())
    found = [row["probability_1"] for row in predict("new.npz")]
    assert found == pytest.approx(model(ids, left).softmax(1)[:, 1].tolist())
    np.savez("new.npz", x=left.numpy())
    with pytest.raises(DataError, match="takes left, ids"):
        predict("new.npz")


@pytest.mark.needs("tables")
def test_nothing_is_lost_or_left_half_written(project):
    write_csv("t.csv", {"a": np.sin(np.arange(50)), "y": ["p", "q"] * 25})
    train(*TABLE, "data.target=y", "data.clip=false")
    project.write("new.csv", "a\n1\n")
    project.write("p.csv", "earlier")
    Path("link.csv").symlink_to("new.csv")
    for output, why in [
        ("link.csv", "is the input"),
        ("t.csv", "is the run's data"),
        ("run/metrics.jsonl", "a file of the run"),
        ("p.xlsx", "End it in .csv"),
    ]:
        with pytest.raises(UserError, match=why):
            predict("new.csv", output=output)
    project.write("bad.csv", "a\n" + "1.5\n" * 3000 + "oops\n")
    before = set(project.path.iterdir())
    with pytest.raises(DataError, match="line 3002"):
        predict("bad.csv", output="p.csv")
    assert (Path("p.csv").read_text(), set(project.path.iterdir())) == ("earlier", before)
    project.write("doubt.csv", "a;b\n1,234;x\n")
    assert predict("doubt.csv", "data.decimal=comma") != predict("doubt.csv", "data.decimal=point")


@pytest.mark.needs("tables")
def test_outputs_that_are_nan_fail_and_nothing_is_written(project):
    x = np.random.default_rng(0).normal(size=(3, 40)).round(3) / 100
    write_csv("t.csv", {"a": x[0], "b": x[1], "y": x[2]})
    train(*TABLE, "data.target=y", "task=regression", "data.clip=false", "trainer.epochs=1")
    write_csv("new.csv", {"a": [0, 3e38], "b": [0, -3e38]})
    with pytest.warns(RunnerWarning, match="far outside"):
        with pytest.raises(UserError, match="NaN or infinity for 1 of 2 rows, first for row 2"):
            predict("new.csv")
        assert not Path("p.jsonl").exists()
        rows = predict("new.csv", "allow=[nan_outputs]")
    assert [row["prediction"] is None for row in rows] == [False, True]
