"""The example package, installed by pip, gets all that a built-in domain does."""

import csv
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/runner-audio"
PITCHES = {"high": 1760, "low": 220}
TRAIN = ("train", "data=wav", "data.path=tones", "data.seconds=0.25")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio") / "site-packages"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder, EXAMPLE]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def write_tone(file, pitch, random, rate=8000):
    time = np.arange(random.integers(1500, 2500)) / rate
    sound = np.sin(2 * np.pi * pitch * random.uniform(0.9, 1.1) * time)
    sound += random.normal(0, 0.3, len(time))
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, rate, 0, "NONE", ""))
        clip.writeframes((sound * 8000).astype("<i2").tobytes())


@pytest.fixture
def audio(project, site):
    project.env["PYTHONPATH"] = str(site)
    random = np.random.default_rng(0)
    for name, pitch in PITCHES.items():
        for number in range(20):
            write_tone(f"tones/{name}/{number}.wav", pitch, random)
        write_tone(f"new/{name}.wav", pitch, random)
    return project


def test_a_package_adds_a_reader_a_task_a_group_and_a_report_section(audio):
    audio.run(*TRAIN, "spectrogram=fine", "loader.batch_size=4", "run.dir=a")
    assert audio.read_json("a/result.json")["metrics"]["val/accuracy"] == 1
    assert audio.read_json("a/preprocessing.json")["settings"]["window"] == 1024

    audio.run("predict", "a", "new", "-o", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["file"], row["prediction"]) for row in rows] == [
        (f"new/{name}.wav", name) for name in PITCHES
    ]

    audio.run("report", "a", "-o", "report.html")
    assert "7.8125 Hz" in Path("report.html").read_text()

    Path("link.csv").hardlink_to("tones/low/3.wav")
    assert "would be lost" in audio.run("predict", "a", "new", "-o", "link.csv", code=2).err


def test_a_package_adds_a_command_and_options(audio):
    assert "Count the WAV files" in audio.run("--help").out
    assert audio.run("clips", "tones", "--json").json["clips"] == {"high": 20, "low": 20}
    assert "There is no WAV file in none." in audio.run("clips", "none", code=2).err
    options = audio.run("config", "--options", "--json").json
    assert "wav" in options["data"]
    assert list(options["spectrogram"]) == ["coarse", "fine"]


def test_a_default_run_imports_no_plug_in(audio):
    code = "import sys, runner; runner.train(['trainer.steps=1'], quiet=True); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], env=audio.env, capture_output=True, text=True, check=True
    )
    modules = done.stdout.split()
    assert "runner.engine.trainer" in modules
    plugins = ("runner.domains", "runner.integrations", "runner_audio")
    assert [name for name in modules if name.startswith(plugins)] == []


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "is missing or has no plugin.toml"),
        ("[commands\n", "plugin.toml must have tables"),
        ("[commands]\nx = { targte = 'a:b' }", "plugin.toml must have tables"),
        ("[commands]\nclips = 'a:b'", "so has another plug-in"),
        ("[exporter]\nx = 'a:b'", "has [exporter]. Did you mean [exporters]?"),
        ("[commands]\nx = 'bad.gone:x'", "plugin.toml names bad.gone:x, but: No module"),
        ("[commands]\nx = 'bad:x'", "plugin.toml names bad:x, but: module 'bad' has no"),
    ],
)
def test_a_broken_plug_in_is_named(audio, manifest, message):
    audio.register_plugin("bad")
    audio.write("bad/__init__.py", "")
    if manifest:
        audio.write("bad/plugin.toml", manifest)
    assert message in audio.run("x", code=2).err


def test_an_option_may_not_hide_behind_a_built_in_one(project):
    project.register_plugin("bad")
    for name in ("__init__.py", "plugin.toml", "conf/model/mlp.yaml"):
        project.write(f"bad/{name}", "")
    assert "Rename the plug-in's file" in project.run("config", code=2).err


@pytest.mark.parametrize(
    ("kept", "words"),
    [
        (None, ""),
        pytest.param(
            "tables", "data=table data.path=t.csv data.target=y", marks=pytest.mark.needs("tables")
        ),
        pytest.param("language", "data=text data.path=t.csv", marks=pytest.mark.needs("language")),
        pytest.param("vision", "model=cnn", marks=pytest.mark.needs("vision")),
    ],
)
def test_it_trains_with_the_other_domains_removed(project, kept, words):
    removed = {"tables", "language", "vision"} - {kept}
    for name in ("runner", "conf"):
        shutil.copytree(ROOT / name, f"copy/{name}", ignore=shutil.ignore_patterns(*removed))
    project.env["PYTHONPATH"] = str(project.path / "copy")
    rows = np.random.default_rng(0).integers(0, (10**6, 2), (300, 2))
    project.write("t.csv", "x,y\n" + "".join(f"{x / 7:.3f},{y}\n" for x, y in rows))
    assert project.run("train", *words.split(), "trainer.steps=2", "--json").json["steps"] == 2
    options = project.run("config", "--options", "--json").json["data"]
    brings = {"tables": "table", "language": "text", "vision": "images"}
    assert {name for name, option in brings.items() if option in options} == {kept} - {None}
