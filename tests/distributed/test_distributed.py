"""Two real processes over gloo, against one. A single pair carries out all the runs, as srun's."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.common import plugins
from runner.distributed.ranks import Ranks
from runner.errors import DataError
from runner.experiment.saved import SavedRun
from runner.hooks import Checkpoint
from runner.loading.base import own_micro_batch, own_part

FILES = {
    "conf/data/lab.yaml": "_target_: lab.data",
    "conf/data/shards.yaml": "{_target_: lab.shards, kind: whole, only_train: false}",
    "conf/model/lab.yaml": "_target_: lab.Net",
    "conf/model/frames.yaml": "{_target_: torch.nn.Embedding, num_embeddings: 5, embedding_dim: 4}",
    "conf/model/mixed.yaml": "_target_: lab.mixed",
    "conf/model/router.yaml": "_target_: lab.Router",
    "conf/task/parts.yaml": "_target_: lab.ByParts",
}
pytestmark = pytest.mark.slow
BASE = ["data=lab", "model=lab", "loader.batch_size=16", "trainer.epochs=2", "hooks.log.every=3"]
BASE += ["optimizer.lr=0.01", "optimizer.weight_decay=0.1"]
PARTS = ["task=parts", "evaluators=[classification_error]"]
STRATEGIES = ("ddp", "fsdp")
SAME = {
    "evaluators": [
        "+data.classes=2",
        "+model.outputs=2",
        "evaluators=[classification_error,confusion_matrix,last_column_auc,last_column_sum,"
        "precision_recall,sum]",
        "task.evaluate_training=true",
        "loader.eval_batch_size=1",  # The second process never has a row.
        "+data.val=9",
    ],
    "weighted": [
        "+data.kind=weighted",
        "task.loss.weight=[1.0,3.0,0.5]",
        "loader.batch_size=5",
        "trainer.accumulate=3",
        "trainer.clip_norm=0.1",
        "task.ema=0.5",
        "freeze=[stem]",
        "optimizer=sgd",
    ],
    "parts": [*PARTS, "+model.width=512", "optimizer=sgd"],
    # One process has 4 rows and two passes, so the other needs filler.
    "passes": [
        *("+data.kind=weighted", "loader.batch_size=7", "trainer.micro_batch=3"),
        "allow=[split_batch]",  # The model counts its calls.
    ],
    "ctc": ["+data.kind=ctc", "task=ctc", "model=frames"],
    "numbers": ["+data.kind=numbers", "task=regression", "+model.outputs=1"],
    "stream": ["+data.kind=stream", "loader.batch_size=8", "trainer.accumulate=2"],
    "batches": ["+data.kind=batches", "evaluators=[classification_error,sum]"],
    "workers": [
        *("+data.kind=noisy", "allow=[augmented_held_out]"),
        *("loader.workers=1", "loader.seeding=sample"),
    ],
    "thawed": ["freeze=[stem]", "+hooks.thaw._target_=lab.Thaw"],
    "bf16": ["trainer.precision=bf16", "optimizer=sgd", "evaluators=[]", "model=mixed"],
    "fp16": ["trainer.precision=fp16", "optimizer=sgd", "evaluators=[]", "trainer.clip_norm=1"],
}
SAME["parts"] += ["+hooks.whole._target_=lab.NoWholeCopy", "hooks.checkpoint.best=2"]
if "language" in plugins.installed():
    SAME["evaluators"] += ["+evaluators=perplexity"]
    SAME["tokens"] = ["+data.kind=tokens", "task=language", "model=gpt", "model.vocabulary=5"]
    SAME["tokens"] += ["model.width=8", "optimizer=sgd"]
NAMED = [*(word for word in BASE if "optimizer" not in word), "+model.width=512", "init_from=parts"]
NAMED += [
    "trainer.epochs=1",
    "optimizers={a:{match:'blocks.*',_target_:runner.optim.muon.Float32Muon},"
    "b:{match:'[hrs]*',_target_:torch.optim.SGD,lr:0.1,momentum:0.9,clip_norm:0.1}}",
]
NOISY = [*PARTS, "+model.noisy=true", "+task.counting=true", "+task.ema=0.5", "+data.train=51"]
NOISY += ["+task.evaluate_training=true", "scheduler=cosine", "trainer.epochs=3"]
MOVED = [*PARTS, "+task.ema=0.5", "+task.evaluate_training=true", "trainer.epochs=4"]
SHARDS = [*BASE[1:], "data=shards", "loader.shuffle=false", "hooks.summary=null", "split.val=0"]
SHARDS += ["+hooks.loads._target_=lab.Loads", "evaluators=[classification_error,sum]"]
LIKE = dict.fromkeys(("own_table", "own_stream", "own_sampler", "shardable", "files"), "joined")
LIKE |= {"sampler": "whole", "drawn": "drawn", "pairs": "pairs"}
"""Each way to shard, and the data that gives one process the same batches."""


def shards(kind, *words):
    own = ["loader.shard=own"] if kind.startswith("own") or kind == "noisy" else []
    own += ["allow=[augmented_held_out]"] if kind == "noisy" else []
    return [*SHARDS, f"data.kind={kind}", f"data.only_train={kind == 'pairs'}", *own, *words]


def act(do, step, rank=1):
    return [f"+hooks.act={{_target_:lab.Act,do:{do},step:{step},rank:{rank}}}"]


def runs_of_the_pair():
    runs = {}
    for strategy in STRATEGIES:
        base = [*BASE, f"trainer.strategy={strategy}"]
        runs |= {f"{name}-{strategy}": [*base, *words] for name, words in SAME.items()}
        runs[f"unbroken-{strategy}"] = [*base, *NOISY]
        runs[f"often-{strategy}"] = [*base, *NOISY, "hooks.evaluate.unit=step"]
        runs[f"broken-{strategy}"] = [*base, *NOISY, *act("term", 5)]
        runs[f"broken-{strategy}:again"] = ["resume"]
        runs[f"nan-{strategy}"] = [*base, "optimizer=sgd", "optimizer.lr=1e30"]
    fsdp = [*BASE, "trainer.strategy=fsdp"]
    runs |= {f"{kind}-pair": shards(kind) for kind in LIKE}
    return runs | {
        "named-fsdp": [*NAMED, "trainer.strategy=fsdp"],
        "searchless": [*BASE, "+model.spare=false"],
        "own-fsdp": shards("own_stream", "trainer.strategy=fsdp"),
        "unsaid": shards("own_stream", "loader.shard=auto"),
        "own-broken": shards("own_stream", *act("term", 3)),
        "own-broken:again": ["resume"],
        "own-stopped": shards("own_table", *act("term", 1)),
        "noisy-unbroken": shards("noisy"),
        "noisy-broken": shards("noisy", *act("term", 8)),
        "noisy-broken:again": ["resume"],
        "shardable-moved": shards("shardable", *act("term", 1)),
        "shardable-never": shards("shardable", "loader.shard=never"),
        "cut": shards("own_table", "data.only_train=true", "split.val=0.2"),
        "twice": shards("twice"),
        "damaged": [*fsdp, *NOISY, *act("term", 7)],
        "damaged:again": ["damage", "hooks.act=null"],
        "moved:to-fsdp": ["resume", "trainer.strategy=fsdp", *act("term", 5)],
        "moved:to-ddp": ["resume", "trainer.strategy=ddp", "hooks.act.step=7"],
        "moved:back": ["resume", "trainer.strategy=fsdp", "hooks.act.step=11"],
        "stopped": [*BASE, *act("stop", 3)],
        "patient": [*BASE, "hooks.early_stop={patience:1,min_delta:9}", "trainer.epochs=9"],
        "pruned": [*BASE, "+hooks.prune._target_=lab.Pruner", "trainer.epochs=9"],
        "timed": [*BASE, "hooks.evaluate={unit:minute,every:0.0001}", "trainer.epochs=9"],
        "lonely": [*BASE, *act("evaluate", 2)],
        "routed": [*fsdp, "model=router"],
        "too-many": [*BASE, "trainer.devices=3"],
        "stopped:other": [*BASE, "seed=1"],
        "ruined": [*fsdp, *act("ruin", 6), "trainer.epochs=900"],  # Last, as it breaks the group.
    }


class Lab:
    def __init__(self, path):
        self.path = path

    def run_pair(self, runs):
        (self.path / "runs.json").write_text(json.dumps(runs))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(port)}
        command = [sys.executable, "lab.py", "runs.json"]
        pair = [
            subprocess.Popen(command, env=os.environ | step | {"SLURM_PROCID": rank})
            for rank in "01"
        ]
        try:
            assert [process.wait(400) for process in pair] == [0, 0]
        finally:
            for process in pair:
                process.kill()
        self.first, self.second = (self.read(f"outcomes-{rank}.json") for rank in "01")

    def read(self, name):
        return json.loads((self.path / name).read_text())

    def rows(self, run):
        lines = (self.path / run / "metrics.jsonl").read_text().splitlines()
        return [{k: v for k, v in json.loads(line).items() if v is not None} for line in lines]

    def weights(self, run, which="last"):
        return load_file(self.path / run / "weights" / f"{which}.safetensors")

    def assert_same(self, run, other, tolerance):
        for which in ("last", "best")[: 1 if run == "pairs-pair" else 2]:
            found, wanted = self.weights(run, which), self.weights(other, which)
            torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
        for found, wanted in zip(self.rows(run), self.rows(other), strict=True):
            assert found == pytest.approx(wanted, abs=tolerance, rel=tolerance)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    made = Lab(tmp_path_factory.mktemp("lab"))
    shutil.copy(Path(__file__).with_name("distributed_lab.py"), made.path / "lab.py")
    for name, text in FILES.items():
        (made.path / name).parent.mkdir(parents=True, exist_ok=True)
        (made.path / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as cleanup:
        cleanup.callback(sys.modules.pop, "lab", None)
        patch.chdir(made.path)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setattr(sys, "path", list(sys.path))
        for name, words in (SAME | {"unmoved": MOVED}).items():
            runner.train([*BASE, *words, f"run.dir={name}"], quiet=True)
        runner.train([*NAMED, "run.dir=named"], quiet=True)
        runner.train([*BASE, "+model.spare=false", "run.dir=spareless"], quiet=True)
        for kind in dict.fromkeys(LIKE.values()):
            runner.train(shards(kind, f"run.dir={kind}-alone"), quiet=True)
        with pytest.raises(KeyboardInterrupt):
            runner.train([*BASE, *MOVED, *act("term", 2, "null"), "run.dir=moved"], quiet=True)
        made.run_pair(runs_of_the_pair())
        runner.resume("shardable-moved", quiet=True)
        with pytest.raises(DataError, match="only with trainer.devices=2, as it began"):
            runner.resume("own-stopped", quiet=True)
        runner.resume("moved", quiet=True)
    return made


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", SAME)
def test_two_processes_give_the_weights_and_metrics_of_one(lab, name, strategy):
    run = f"{name}-{strategy}"
    assert lab.first[run].get("status") == "finished", lab.first[run]
    assert lab.first[run] == lab.second[run]
    assert lab.read(f"{run}/run.json")["processes"] == 2
    assert "test/loss" in lab.first[run]["metrics"]
    if run != "passes-fsdp":  # Its summary comes before sharding, and is of a whole batch.
        assert lab.read(f"{run}/graph.json") == lab.read(f"{name}/graph.json")
    lab.assert_same(run, name, {"bf16": 5e-3, "fp16": 1e-3}.get(name, 1e-5))


def test_fsdp_starts_from_a_run_with_muon_and_another_optimizer(lab):
    lab.assert_same("named-fsdp", "named", 1e-5)


def test_fsdp_gathers_in_16_bits_only_what_autocast_would_narrow(lab):
    assert lab.read("gathered.json") == {
        "linear.weight": "torch.bfloat16",
        "norm.weight": "torch.float32",
        "exact.weight": "torch.float32",
    }


def test_ddp_searches_for_unused_weights_only_if_the_first_step_had_some(lab):
    def searches(run):
        state = Checkpoint(lab.path / run).latest()
        return state["processes"][0]["strategy"]["searches"]

    assert (searches("numbers-ddp"), searches("searchless")) == (True, False)
    lab.assert_same("searchless", "spareless", 1e-5)


@pytest.mark.parametrize("kind", LIKE)
def test_shards_give_what_one_process_gets_from_the_same_batches(lab, kind):
    assert lab.first[f"{kind}-pair"].get("status") == "finished", lab.first[f"{kind}-pair"]
    lab.assert_same(f"{kind}-pair", f"{LIKE[kind]}-alone", 1e-5)


@pytest.mark.parametrize("kind", sorted(LIKE.keys() - {"pairs"}))
def test_each_row_is_loaded_by_one_process_only(lab, kind):
    first, second = (lab.read(f"{kind}-pair/loaded-{rank}.json") for rank in "01")
    assert first and second
    assert sorted(first + second) == sorted(lab.read(f"{LIKE[kind]}-alone/loaded-0.json"))


def test_with_shard_never_each_process_reads_all_of_a_stream(lab):
    assert lab.read("shardable-never/loaded-1.json") == [*range(48)] * 2
    lab.assert_same("shardable-never", "whole-alone", 1e-5)


def test_a_run_from_before_sharded_loading_goes_on_without_it(tmp_path):
    words = ["trainer.steps=1", f"run.dir={tmp_path}/old"]
    runner.train(words, quiet=True)
    config, file = tmp_path / "old/config.yaml", tmp_path / "old/run.json"
    config.write_text(config.read_text().replace("  shard: auto\n", ""))
    del (record := json.loads(file.read_text()))["config"]["loader"]["shard"]
    del record["defaults"]
    file.write_text(json.dumps(record))
    assert SavedRun.open(tmp_path / "old").config.settings.loader.shard == "never"
    assert runner.train(words, quiet=True).status == "finished"


def test_data_that_shards_itself_works_under_fsdp(lab):
    lab.assert_same("own-fsdp", "joined-alone", 1e-5)


def test_shards_resume_to_the_same_bits(lab):
    lab.assert_same("own-broken", "own_stream-pair", 0)
    lab.assert_same("noisy-broken", "noisy-unbroken", 0)


def test_one_process_goes_on_with_the_shards_of_two(lab):
    lab.assert_same("shardable-moved", "joined-alone", 1e-5)


def test_one_process_evaluates_all_the_rows_behind_a_distributed_sampler(lab, project):
    project.env["PYTHONPATH"] = os.pathsep.join([str(lab.path), *sys.path])
    scored = project.run(
        "eval", lab.path / "sampler-pair", "--split", "test", "--trust", "--json"
    ).json
    wanted = lab.first["sampler-pair"]["metrics"]["test/loss"]
    assert scored["metrics"]["test/loss"] == pytest.approx(wanted)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_confusion_matrix_counts_each_row_once(lab, strategy):
    matrix = "artefacts/val/confusion_matrix.json"
    assert lab.read(f"evaluators-{strategy}/{matrix}") == lab.read(f"evaluators/{matrix}")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sigterm_to_one_process_stops_both_and_they_resume_to_the_same_bits(lab, strategy):
    run = f"broken-{strategy}"
    assert lab.first[run] == lab.second[run] == {"raised": "Interrupted", "message": "15"}
    assert [resume["step"] for resume in lab.read(f"{run}/run.json")["resumes"]] == [5]
    lab.assert_same(run, f"unbroken-{strategy}", 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_evaluating_more_often_changes_no_weight(lab, strategy):
    often, seldom = lab.weights(f"often-{strategy}"), lab.weights(f"unbroken-{strategy}")
    torch.testing.assert_close(often, seldom, atol=0, rtol=0)


def test_a_run_moves_between_one_process_ddp_and_fsdp(lab):
    assert [resume["step"] for resume in lab.read("moved/run.json")["resumes"]] == [2, 5, 7, 11]
    lab.assert_same("moved", "unmoved", 1e-5)


def test_a_damaged_shard_sends_both_back_and_only_whole_checkpoints_stay(lab):
    assert lab.read("damaged/run.json")["resumes"][0]["step"] == 4
    assert (
        "step-00000007.shards is missing or changed" in (lab.path / "damaged/train.log").read_text()
    )
    lab.assert_same("damaged", "unbroken-fsdp", 0)
    folder = lab.path / "damaged/checkpoints"
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    ends = ("safetensors", "shards/rank-00000.safetensors", "shards/rank-00001.safetensors")
    assert files == {f"step-{step:08d}.{end}" for step in (8, 12) for end in ends}


def test_a_shard_that_is_not_finite_fails_the_run_and_is_never_saved(lab):
    result = lab.read("ruined/result.json")
    assert result["status"] == "failed"
    assert "By step 8, 'spare.weight' holds NaN" in result["error"]
    kept = sorted(path.name for path in (lab.path / "ruined/checkpoints").glob("step-*"))
    assert kept == ["step-00000004.safetensors", "step-00000004.shards"]
    for which in ("last", "best"):
        assert lab.weights("ruined", which)["spare.weight"].isfinite().all()


@pytest.mark.parametrize(
    ("run", "status", "steps"),
    [
        ("stopped", "early_stopped", 3),
        ("patient", "early_stopped", 8),
        ("pruned", "pruned", 8),
        ("timed", "finished", 36),
    ],
)
def test_the_processes_agree_on_when_to_act(lab, run, status, steps):
    assert (lab.first[run]["status"], lab.first[run]["steps"]) == (status, steps)
    assert lab.first[run] == lab.second[run]
    assert any(row["step"] == steps and "val/loss" in row for row in lab.rows(run))


def test_a_hook_can_ask_to_run_in_the_first_process_only(lab):
    assert [path.name for path in lab.path.glob("pruner-*")] == ["pruner-0"]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("nan-ddp", "The training loss became"),
        ("nan-fsdp", "The training loss became"),
        ("lonely", "A hook that calls trainer.evaluate"),
        ("routed", "large blocks in the same order"),
        ("cut", "no split can be cut from it"),
        ("unsaid", "If it shards itself by rank, set loader.shard=own"),
        ("twice", "its sampler shards it again"),
        ("too-many", "trainer.devices is 3, but srun started 2 processes"),
        ("stopped:other", "holds a run with another config"),
    ],
)
def test_both_processes_end_with_the_same_clear_error(lab, run, words):
    assert words in lab.first[run]["message"]
    assert lab.first[run] == lab.second[run]


def test_a_refused_run_leaves_no_folder(lab):
    assert not any((lab.path / run).exists() for run in ("too-many", "cut", "twice"))


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("full", [2, 7, 16])
def test_shares_hold_each_row_once_and_no_needless_single_row(size, full):
    for rows in range(1, full + 1):
        shares = [own_part(list(range(rows)), rank, size, full) for rank in range(size)]
        assert sorted(row for part, count in shares if count for row in part) == [*range(rows)]
        assert all(count in (0, len(part)) for part, count in shares)
        assert min(len(part) for part, _ in shares) >= (2 if rows > 1 and full >= 2 * size else 1)


def test_a_ready_made_batch_that_has_no_common_rows_goes_to_one_process():
    ranks = Ranks()
    ranks.rank, ranks.size = 1, 2
    graph = {"nodes": torch.ones(5, 3), "edges": torch.ones(2, 9)}
    assert [own_micro_batch(graph, 5, number, ranks) for number in (0, 1)] == [
        (graph, 0),
        (graph, 5),
    ]
