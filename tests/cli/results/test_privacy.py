"""Secrets, private rows and the user's own files stay where they are."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.common.files.paths import withheld_permissions
from runner.common.secrets import hide, hide_in_command
from runner.config import compose
from runner.errors import UserError

TABLE = ["data=table", "data.path=t.csv", "data.target=y", "trainer.steps=2", "allow=[all]"]
SECRET = "FAKEvalue123"
HOOKS = """
import os, runner

class Fails(runner.Hook):
    def on_step_end(self, trainer):
        raise RuntimeError(f"401 for {os.environ['MY_API_TOKEN']} at ftp://me:inline" + "99@host")

class Writes(runner.Hook):
    def on_train_start(self, trainer):
        (trainer.run.folder / "from_hook.txt").touch()
"""


def holding(text, folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]


def open_to_others(*paths):
    return [str(path) for path in map(Path, paths) if path.stat().st_mode & 0o077]


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


@pytest.fixture
def table(project):
    rows = (f"PATIENT{n} was seen,WARD{n % 3},{n % 7},{'ab'[n % 2]}\n" for n in range(60))
    return project.write("t.csv", "notes,ward,x,y\n" + "".join(rows))


@pytest.mark.parametrize(
    "words",
    [
        [f"data.api_key={SECRET}"],
        ["data.dbPassword=123456"],
        [f"data.token={SECRET}"],
        [f"data.url=postgres://me:{SECRET}@db/x"],
        [f"data.url='https://host/x?a=1&access_token={SECRET}'"],
        [f"+data.headers={{Authorization:'Basic {SECRET}'}}"],
        [f"data.password=${{oc.env:NOT_SET,{SECRET}}}"],
        [f"+word={SECRET}", "data.password=${word}"],
        [f"data.api_key={SECRET}", "data.api_key=null"],
    ],
)
def test_a_typed_secret_is_refused(words):
    with pytest.raises(UserError, match=r"(?s)\$\{oc.env:\w+}.*typed_secret") as refusal:
        compose(["data._target_=mine.data", *words])
    assert SECRET not in str(refusal.value)
    compose(["data._target_=mine.data", *words, "allow=[typed_secret]"])


def test_names_that_only_look_like_credentials_pass(monkeypatch):
    monkeypatch.setenv("PW", SECRET)
    words = (
        "tokenizer=GPT2Large1234 pad_token=PADDING123 max_tokens=123456789 key=input_ids "
        "token=word sort_key=length use_auth_token=true credentials=keys/mine.json "
        "types={password:text} url=ssh://git@host:22/x api_key=${oc.env:PW} "
        "dsn=postgres://me:${oc.env:PW}@db/x path=s3://bucket/x"
    )
    config = compose(["data._target_=mine.data", *(f"+data.{word}" for word in words.split())])
    assert config.settings.data["api_key"] == SECRET


@pytest.mark.parametrize(
    ("line", "words"),
    [(f"# api_key: {SECRET}\n", []), ("", [f"+model.password=${{oc.env:HOME}},{SECRET}"])],
)
def test_a_sweep_with_a_secret_writes_nothing(project, line, words):
    project.write("conf/experiment/mine.yaml", f"# @package _global_\n{line}seed: 1\n")
    done = project.run("sweep", "experiment=mine", "seed=1,2", *words, "sweep.dir=s", code=2)
    assert "typed_secret" in done.err
    assert not Path("s").exists()


def test_secrets_are_hidden_in_text(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    monkeypatch.setenv("STRIPE_KEY", "a b/" + SECRET)
    monkeypatch.setenv("DATABASE_URL", "mysql://me:other-pass@db")
    monkeypatch.setenv("EOS_TOKEN", "<|endoftext|>")
    assert hide(f"hunter2 a%20b%2F{SECRET} other-pass <|endoftext|>") == (
        "${oc.env:PGPASSWORD} ${oc.env:STRIPE_KEY} *** <|endoftext|>"
    )
    assert hide("401 for https://me:p@ss@host:80/a?b=1&token=abcd&c=2") == (
        "401 for https://me:***@host:80/a?b=1&token=***&c=2"
    )
    command = ["--api-key", "abcdef", "--password=ghijkl", "--pad-token", "PADDING123"]
    assert hide_in_command(command) == ["--api-key", "***", "--password=***", *command[3:]]


def test_an_error_and_an_allowed_secret_reach_no_report_or_tracker(project, monkeypatch):
    project.write("hooks.py", HOOKS)
    monkeypatch.setenv("MY_API_TOKEN", SECRET)
    words = ["run.dir=a", "loggers=[csv]", "+db.password=typed777", "allow=[typed_secret]"]
    words += ["run.note=${db.user}", "+db.user=me", "+hooks.mine._target_=hooks.Fails"]
    with pytest.raises(RuntimeError):
        runner.train(words, quiet=True)
    assert "401 for" in project.read_json("a/result.json")["error"]
    project.run("report", "a", "-o", "out/r.html")
    assert not holding(SECRET, "a") + holding("inline99", "a")
    assert holding("db.password", "a/csv")
    assert not holding("typed777", "a/csv") + holding("typed777", "out")
    assert "Allowed: typed_secret" in project.run("show", "a").out
    assert '"allow": [' in project.run("compare", "a", "--json").out
    assert "typed_secret" in project.run("compare", "a").out


@pytest.mark.needs("tables")
@pytest.mark.parametrize(
    "command",
    [
        "train run.dir=https://b/x",
        "train data=table data.target=y data.path=https://host/t.csv",
        "train init_from=hdfs://b/x",
        "train loggers=[tensorboard] loggers.tensorboard.dir=s3://b/x",
        "sweep seed=1,2 sweep.dir=ftp://b/x",
        "show hdfs://b/x",
        "report last -o s3://b/x.html",
    ],
)
def test_an_address_is_no_folder(project, command):
    assert "is an address" in project.run(*command.split(), code=2).err
    assert not list(project.path.iterdir())


@pytest.mark.needs("tables")
def test_copies_of_a_private_table_are_private(project, table, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", "cache")
    tracked = ["loggers=[tensorboard]", "+evaluators=confusion_matrix"]
    runner.train([*TABLE, "run.dir=public", *tracked, "loggers.tensorboard.rows=true"], quiet=True)
    assert holding("val/worst", "public/tensorboard")
    runner.predict("public", "t.csv", "public.csv", quiet=True)
    assert len(open_to_others("public", "public/preprocessing.json", "public.csv")) == 3
    table.chmod(0o600)
    runner.train([*TABLE, "run.dir=a", *tracked], quiet=True)
    runner.predict("public", "t.csv", "p.csv", quiet=True)
    project.run("report", "a", "--rows", "-o", "rows/r.html")
    project.run("report", "a", "-o", "plain/r.html")
    copies = ["a", *Path("a").rglob("*"), *Path("cache/prepared").glob("*/*"), "p.csv"]
    assert not open_to_others(*copies, "rows/r.html")
    assert holding("PATIENT", "rows")
    assert holding("WARD1", "rows")
    assert not holding("PATIENT", "plain") + holding("WARD1", "plain")
    assert holding("Confusion matrix", "plain")
    assert not holding("val/worst", "a/tensorboard")


def test_a_closed_folder_counts_unless_the_copy_is_in_it(tmp_path):
    (home := tmp_path / "home").mkdir(0o700)
    (source := home / "t.csv").touch()
    assert withheld_permissions(source, home / "run") == 0
    assert withheld_permissions(source, tmp_path / "run") == 0o077
    source.chmod(0o640)
    assert withheld_permissions(home / "*.csv", home / "run") == 0o007


def test_a_default_name_replaces_only_our_own_output(project):
    runner.train(["trainer.steps=1", "run.dir=a"], quiet=True)
    for command, name in (("report", "report.html"), ("plot", "figure.pdf")):
        project.run(command, "a")
        project.run(command, "a")
        project.write(name, "mine")
        assert "would be lost" in project.run(command, "a", code=2).err
        assert Path(name).read_text() == "mine"
    for name in ("model.pt2", "model.pt2.json"):
        mine = project.write(name, "mine")
        assert f"{name} exists" in project.run("export", "a", code=2).err
        mine.unlink()


def test_rm_keeps_what_was_added_after_training(project):
    project.write("hooks.py", HOOKS)
    early = project.write("early.txt", "mine")
    words = ["trainer.steps=1", "run.dir=a", "loggers=[csv,tensorboard]"]
    runner.train([*words, "+hooks.mine._target_=hooks.Writes"], quiet=True)
    added = ["artefacts/mine.json", "notes.txt", "plots/a.png", "weights/pruned.safetensors"]
    added += ["checkpoints/step-00000001.safetensors.good"]
    for name in added:
        project.write(f"a/{name}", "mine")
    early.rename("a/early.txt")
    shutil.copytree("a", "copy", copy_function=shutil.copyfile)
    project.write("a/code/analysis.py", "")
    assert "notes.txt" in project.run("rm", "a/weights/..", "copy", "--yes").out
    for folder, more in (("a", ["code/analysis.py"]), ("copy", ["from_hook.txt"])):
        left = [str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file()]
        assert sorted(left) == sorted([*added, "early.txt", *more])


@pytest.mark.parametrize("make", ["partial.touch()", "(partial / 'a').mkdir(parents=True)"])
def test_a_stopped_command_leaves_no_partial_output(tmp_path, make):
    code = (
        "import pathlib, signal\nfrom runner.common.files.atomic import partial_for\n"
        "with partial_for(pathlib.Path('p.csv')) as partial:\n"
        f"    {make}\n    signal.raise_signal(signal.SIGTERM)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False)
    assert done.returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_an_export_that_does_not_fit_on_the_disk_says_so(project):
    runner.train(["trainer.steps=1", "run.dir=a"], quiet=True)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    done = project.run("export", "a", "-o", "m.pt2", code=1, preexec_fn=limit)
    assert "disk is full" in done.err
    assert len(done.err.splitlines()) == 1
    assert [path.name for path in project.path.iterdir()] == ["a"]
