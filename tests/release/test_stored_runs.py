"""What a release stored opens whole in every later one.

scripts/store_runs.py made each folder with the release's own code. Never rewrite one: it stands for
the runs that users have on their disks. Only the command and the public API are used here.
"""

import base64
import csv
import functools
import io
import json
import runpy
import shutil
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import runner

STORED = Path(__file__).parents[1] / "stored"
KINDS = sorted(f"{each.parent.name}/{each.name}" for each in STORED.glob("format-*/*/"))
SWEEPS = [name for name in KINDS if (STORED / name / "run/sweep.json").exists()]
RUNS = [name for name in KINDS if (STORED / name / "run/run.json").exists()]


def read(file):
    text = Path(file).read_text()
    if Path(file).suffix == ".csv":
        rows = csv.DictReader(text.splitlines())
        return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]
    if Path(file).suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return json.loads(text)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if "__pycache__" not in file.parts}


@functools.cache
def arithmetic(folder):
    return runpy.run_path(str(folder / "arithmetic.py"))["digest"]()


def unpack(name):
    """Copies the user's folder here. Gives what the release found, and how near we must come."""
    ignored = shutil.ignore_patterns("expected*")
    shutil.copytree(STORED / name, ".", ignore=ignored, dirs_exist_ok=True)
    expected = read(STORED / name / "expected.json")
    alike = expected["arithmetic"] == arithmetic((STORED / name).parent)
    if alike and expected.get("transformers") in (None, version("transformers")):
        return expected, 0
    warnings.warn("Stored with other arithmetic: compared within a tolerance.", stacklevel=1)
    return expected, expected["tolerance"]


def assert_holds(found, expected, tolerance, where=""):
    """All that the release gave is there. A later one may add keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key, value in expected.items():
            assert_holds(found[key], value, tolerance, f"{where} {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, tolerance, f"{where} {index}")
    elif isinstance(expected, float) and tolerance:
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 10), where
    else:
        assert found == expected, where


def assert_same_weights(file, expected_file, tolerance):
    found, expected = load_file(file), load_file(expected_file)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        where = f"{file} {key}"
        np.testing.assert_allclose(found[key], tensor, tolerance, tolerance / 10, err_msg=where)
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), where
        assert tolerance or found[key].tobytes() == tensor.tobytes(), where


def assert_ends_as_released(run, expected, tolerance):
    result = without(read(expected / "result.json"), "format", "dir")
    assert_holds(read(run / "result.json"), result, tolerance, f"{run} result")
    for file in [*expected.glob("metrics.*"), *expected.glob("artefacts/*/*")]:
        ours = run / file.relative_to(expected)
        assert_holds(decoded(read(ours)), decoded(read(file)), tolerance, str(ours))
    for name in ("weights/last.safetensors", "weights/best.safetensors"):
        assert_same_weights(run / name, expected / name, tolerance)


def decoded(content):
    """With thumbnails as their pixels, as the same picture has many PNG encodings."""
    if not (isinstance(content, dict) and "images" in content):
        return content
    pictures = (Image.open(io.BytesIO(base64.b64decode(text))) for text in content["images"])
    return content | {"images": [np.asarray(picture).tolist() for picture in pictures]}


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def outcome(sweep):
    """sweep.json, less the places, the times, and commands, which spell out old defaults."""
    kept = {key: sweep[key] for key in ("id", "name", "status", "metric", "mode", "settings")}
    trials = [without(trial, "dir", "seconds") for trial in sweep["trials"]]
    return kept | {"trials": trials, "best": without(sweep["best"], "dir", "command", "refit")}


@pytest.mark.needs("language", "tables", "vision")
@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_as_in_its_release(project, name):
    _, tolerance = unpack(name)
    stopped, identity = read("run/result.json"), read("run/run.json")["id"]
    result = runner.resume("run", quiet=True, trust=True)
    assert stopped["status"] == "interrupted"
    assert result.steps > stopped["steps"] > 0
    # Starting over would end with the same bits.
    record = read("run/run.json")
    assert [each["step"] for each in record["resumes"]] == [stopped["steps"]]
    assert record["id"] == identity
    assert_ends_as_released(Path("run"), STORED / name / "expected", tolerance)
    # Its own command finds it finished, though the built-in options have gained keys.
    assert runner.train(record["overrides"], quiet=True).steps == result.steps


@pytest.mark.needs("tables")
@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_resumes_and_prunes_as_in_its_release(project, name):
    _, tolerance = unpack(name)
    before = [trial["status"] for trial in read("run/sweep.json")["trials"]]
    assert before[2] == "interrupted"
    stopped = read("run/002/result.json")["steps"]
    done = contents("run/000") | contents("run/001")

    sweep = runner.sweep.resume("run", quiet=True, trust=True)
    expected = STORED / name / "expected"
    released = outcome(read(expected / "sweep.json"))
    # A trial that its release pruned is now paused at the same step, and may be revived.
    behind = released["trials"][3]["status"] == "pruned"
    if behind:
        released["trials"][3]["status"] = released["settings"][3]["status"] = "paused"
    assert_holds(sweep, released, tolerance)
    assert [each["step"] for each in read("run/002/run.json")["resumes"]] == [stopped]
    assert contents("run/000") | contents("run/001") == done
    if behind:
        logged, then = (read(each / "003/metrics.jsonl") for each in (Path("run"), expected))
        then[-1] = without(then[-1], "train/loss", "lr")  # Only a run that ends logs out of turn.
        assert_holds(logged, then, tolerance)
        for name in ("003/weights/last.safetensors", "003/weights/best.safetensors"):
            assert_same_weights(Path("run", name), expected / name, tolerance)
    for trial in ("002",) if behind else ("002", "003"):
        assert_ends_as_released(Path("run", trial), expected / trial, tolerance)


@pytest.mark.needs("language", "tables", "vision")
@pytest.mark.filterwarnings("ignore:.*were not seen in training")
@pytest.mark.parametrize(
    "name", [n for n in RUNS + SWEEPS if read(STORED / n / "expected.json")["use"]]
)
def test_predict_and_eval_give_what_the_release_gave(project, name):
    expected, tolerance = unpack(name)
    before = contents("run")
    for weights in expected["use"]:
        run = expected["used"]
        runner.predict(
            run, expected["source"], "out.jsonl", weights=weights, quiet=True, trust=True
        )
        metrics = runner.evaluate(run, weights=weights, quiet=True).metrics
        found = {"predictions": read("out.jsonl"), "metrics": metrics}
        assert_holds(found, expected["use"][weights], tolerance, weights)
        assert list(found["predictions"][0]) == list(expected["use"][weights]["predictions"][0])
    assert contents("run") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"), [("format-1/own", "model.pt2"), ("format-1/plateau", "model.onnx")]
)
def test_an_export_predicts_what_the_release_did(project, name, file):
    expected, _ = unpack(name)
    described = runner.export("run", file, predictions=True, quiet=True, trust=True)
    x = np.load(expected["source"])
    if file.endswith(".pt2"):
        found = torch.export.load(file).module()(torch.from_numpy(x)).detach()
    else:
        import onnxruntime

        [found] = onnxruntime.InferenceSession(file).run(None, {described["inputs"][0]["name"]: x})
    wanted = [
        [value for key, value in row.items() if key.startswith("probability_")]
        for row in expected["use"]["best"]["predictions"]
    ]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.fixture
def shelf(project):
    """Every stored run and sweep under runs/, without the data, which looking doesn't need."""
    folders = {name: Path("runs", name.replace("/", "-")) for name in RUNS + SWEEPS}
    for name, folder in folders.items():
        shutil.copytree(STORED / name / "run", folder)
    before = contents("runs")
    yield folders
    assert contents("runs") == before


@pytest.mark.slow
def test_ls_lists_them_all(project, shelf):
    listed = {entry["id"]: entry for entry in project.run("ls", "--json").json}
    assert len(listed) == len(shelf)
    for name in RUNS:
        result = without(read(shelf[name] / "result.json"), "format", "dir")
        entry = listed[read(shelf[name] / "run.json")["id"]]
        assert_holds(entry, result | {"kind": "run", "notes": []}, 0, name)
    for name in SWEEPS:
        entry = listed[read(shelf[name] / "sweep.json")["id"]]
        assert_holds(entry, {"kind": "sweep", "status": "interrupted", "notes": []}, 0, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_show_has_the_whole_run(project, name):
    unpack(name)
    shown = project.run("show", "run", "--json").json
    result = without(read("run/result.json"), "format", "dir")
    assert_holds(shown, result | {"notes": []}, 0)
    rows = read("run/metrics.jsonl")
    for metric in {key for row in rows for key in row if key.endswith("loss")}:
        points = [(row["step"], row[metric]) for row in rows if metric in row]
        curve = shown["curves"][metric]
        assert list(zip(curve["step"], curve["value"], strict=True)) == points
    assert len(shown["artefacts"]) == len(list(Path("run/artefacts").rglob("*.json")))
    assert shown["graph"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_show_has_the_whole_sweep(project, name):
    unpack(name)
    assert_holds(project.run("show", "run", "--json").json, outcome(read("run/sweep.json")), 0)
    assert "interrupted" in project.run("show", "run").out


@pytest.mark.slow
def test_report_has_them_all(project, shelf):
    done = project.run("report", *shelf.values(), "--top", 99, "-o", "report.html", "--json")
    assert done.json["notes"] == []
    page = Path("report.html").read_text()
    records = list(Path("runs").rglob("run.json"))
    assert len(done.json["runs"]) == len(records) > len(shelf)
    for record in records:
        assert read(record)["id"] in page, record
