"""Repeat a two-process run with a loader worker and a final test, under load, and count hangs.

    python scripts/stress_workers.py --repeats 300

The two processes train again and again, so that torch is imported once. Every run must end with
the same test loss, and leave no worker. Exits 1 otherwise, or if any run hung.

A worker can hang only if it is forked while one of gloo's threads holds a lock of Python's, which
is for microseconds. --preempt makes that common. It needs Linux and a C compiler.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

PROJECT = """
import torch


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(40, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(4) / 10, int(self.x[index, 0] > 0)


def net():
    return torch.nn.Linear(4, 2)
"""
PREEMPT = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Python's locks are semaphores. gloo's threads lose the CPU just before they free one. */
int sem_post(void *lock) {
    static int (*plain)(void *);
    char thread[16] = "";
    if (!plain) plain = dlsym(RTLD_NEXT, "sem_post");
    prctl(PR_GET_NAME, thread);
    if (strstr(thread, "gloo")) usleep(100000);
    return plain(lock);
}
"""
RANK = """
import gc, json, multiprocessing, os, sys
import runner

forks = []
os.register_at_fork(before=lambda: forks.append(1))
words = ["model._target_=points.net", "data._target_=points.Points", "split.test=0.2"]
words += ["loader.workers=1", "loader.batch_size=16", "trainer.epochs=1", "trainer.threads=1"]
words += ["trainer.devices=2", "trainer.device=cpu", "hooks.summary=null"]
words += ["allow=[augmented_held_out]"]
for number in range(int(sys.argv[1]), int(sys.argv[2])):
    forks.clear()
    gc.collect()
    gc.freeze()
    result = runner.train([*words, f"run.dir=runs/{number}"], quiet=True)
    left = len(multiprocessing.active_children())
    with open(f"rank{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps([result.metrics["test/loss"], len(forks), left]), file=file)
"""


def preload_stalls(folder: Path) -> None:
    """For the processes that are started from now on."""
    os.environ["LD_PRELOAD"] = library = str(folder / "preempt.so")
    build = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-", "-ldl"]
    subprocess.run(build, input=PREEMPT, text=True, check=True, env={"PATH": os.defpath})


def reports(folder: Path, rank: int) -> list[list[float]]:
    """For each finished run: its test loss, its forks, and the workers that it left."""
    return [json.loads(line) for line in (folder / f"rank{rank}.jsonl").read_text().splitlines()]


def start(stack: ExitStack, code: str, *words: object, **options: object) -> subprocess.Popen:
    command = [sys.executable, "-c", code, *map(str, words)]
    process = subprocess.Popen(command, process_group=0, **options)

    @stack.callback
    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    return process


def hangs(folder: Path, first: int, last: int, patience: float) -> bool:
    """Do the runs from `first` on, until one takes longer than `patience`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RUNNER_CACHE": str(folder / "cache")}
    with ExitStack() as stack:
        variables = (os.environ | shared | {"RANK": n, "LOCAL_RANK": n} for n in "01")
        ranks = [start(stack, RANK, first, last, cwd=folder, env=each) for each in variables]
        done, deadline = len(reports(folder, 0)), time.monotonic() + 3 * patience
        while (codes := [rank.poll() for rank in ranks]) != [0, 0]:
            if any(codes):
                sys.exit(f"A process failed. The exit codes: {codes}")
            time.sleep(0.5)
            if (now := len(reports(folder, 0))) > done:
                done, deadline = now, time.monotonic() + patience
            if time.monotonic() > deadline:
                return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--load", type=int, default=os.cpu_count(), help="Busy processes.")
    parser.add_argument("--patience", type=float, default=30, help="Seconds that make a hang.")
    parser.add_argument("--preempt", action="store_true", help="Stall gloo inside that lock.")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its processes are ended.
    hung, began = 0, time.monotonic()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, text in {"points.py": PROJECT, "rank0.jsonl": "", "rank1.jsonl": ""}.items():
            (folder / name).write_text(text)
        if options.preempt:
            preload_stalls(folder)
        for _ in range(options.load):
            start(stack, "while True: pass")
        while (done := len(reports(folder, 0)) + hung) < options.repeats:
            hung += hangs(folder, done, options.repeats, options.patience)
        losses, forks, left = zip(*reports(folder, 0), *reports(folder, 1), strict=True)
    print(
        f"{options.repeats} runs in {time.monotonic() - began:.0f} s: {hung} hung. "
        f"{sum(forks)} forks, of which {sum(forks) - min(forks) * len(forks)} were replaced. "
        f"{sum(left)} workers left, {len(set(losses))} distinct test loss."
    )
    sys.exit(bool(hung or sum(left) or len(set(losses)) > 1))


if __name__ == "__main__":
    main()
