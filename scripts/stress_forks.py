"""Fork straight after a collective, many times, and count the children that never start.

    python scripts/stress_forks.py --repeats 150

This is the moment at which a loader's worker can hang, without the run around it. Plain forks and
runner's checked ones take turns. gloo's threads are stalled as by `stress_workers.py --preempt`.
Exits 1 if a checked one hung. Use it on a busy machine.
"""

import argparse
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from stress_workers import preload_stalls

from runner.common.processes.forks import safe_forks
from runner.distributed.environment import LOOPBACK_INTERFACE


def child_hangs(patience: float) -> bool:
    source, sink = os.pipe()
    # gloo's thread is left with the last reference to each tensor, and enters Python to free it.
    dist.all_reduce_coalesced([torch.ones(1) for _ in range(2)])
    time.sleep(0.005)
    if (child := os.fork()) == 0:
        os.write(sink, b".")
        os._exit(0)
    has_started = select.select([source], [], [], patience)[0]
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os.close(source)
    os.close(sink)
    return not has_started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=150)
    parser.add_argument("--patience", type=float, default=5, help="Seconds that make a hang.")
    options = parser.parse_args()
    if "preempt.so" not in os.environ.get("LD_PRELOAD", ""):
        with tempfile.TemporaryDirectory() as folder:
            preload_stalls(Path(folder))
            sys.exit(subprocess.call([sys.executable, "-W", "ignore", *sys.argv]))
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    forks, hung = Counter(), Counter()
    os.register_at_fork(after_in_parent=lambda: forks.update([way]))
    for _ in range(options.repeats):
        for way, context in (("plain", nullcontext), ("checked", safe_forks)):
            with context():
                hung[way] += child_hangs(options.patience)
    for way, count in forks.items():
        print(f"{way}: {hung[way]} of {options.repeats} hung, {count - options.repeats} replaced.")
    dist.destroy_process_group()
    sys.exit(bool(hung["checked"]))


if __name__ == "__main__":
    main()
