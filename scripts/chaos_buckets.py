"""Kill runs in a bucket at random moments, behind a proxy that drops and delays requests.

    python scripts/chaos_buckets.py --kills 100

It starts SeaweedFS on loopback, so its `weed` must be on the PATH (conda-forge: seaweedfs). After
most kills the cache is thrown away, as a rented machine is. The run is that of chaos.py, and must
end as the unbroken one did. Exits 1 on any difference.
"""

import argparse
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import botocore.exceptions
import chaos
import s3_proxy
from s3_proxy import Fault

FAULTS: dict[Fault, int] = {None: 85, "drop": 3, "lose": 3, "cut": 2, "503": 2, 0.3: 4, 1.5: 1}
WAYS = {"kill": 5, "kill while uploading": 3, "kill while starting": 1, "SIGTERM": 1}


@contextmanager
def seaweed(folder: Path) -> Iterator[int]:
    """Yields the port of its S3 server."""
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [each.getsockname()[1] for each in sockets]
    parts = [f"{p}.port{s}" for p in ("s3", "master", "volume", "filer") for s in ("", ".grpc")]
    keys = [{"accessKey": s3_proxy.KEY, "secretKey": s3_proxy.SECRET}]
    user = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    command += ["-master.volumeSizeLimitMB=1000", "-volume.max=50"]
    command += [f"-{part}={port}" for part, port in zip(parts, ports, strict=True)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            yield ports[0]
        finally:
            server.kill()


class Bench:
    def __init__(self, folder: Path, port: int, epochs: int, seed: int) -> None:
        self.local = chaos.Bench(folder, epochs, seed)
        self.folder, self.random, self.tally = folder, random.Random(seed), Counter[str]()
        os.environ.update(s3_proxy.environment(port))
        self.s3, self.proxy = boto3.client("s3"), s3_proxy.Proxy(port)
        self.proxy.fault, self._was_uploading = self._fault, False
        for _ in range(120):
            with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                self.s3.create_bucket(Bucket="runs")
                self.s3.put_object(Bucket="runs", Key="ready", Body=b"yes")
                return
            time.sleep(0.5)
        sys.exit("SeaweedFS didn't start.")

    def _fault(self, method: str, path: str) -> Fault:
        self._was_uploading |= method == "PUT" and "/checkpoints/" in path
        fault = random.choices(list(FAULTS), list(FAULTS.values()))[0]
        self.tally["spoilt requests" if fault else "sound requests"] += 1
        return fault

    @property
    def kills(self) -> int:
        return sum(self.tally[way] for way in WAYS)

    def complete(self, run: str, workers: int, until_kills: int) -> None:
        cache, reached = self.folder / "machine", 0
        environment = os.environ | s3_proxy.environment(self.proxy.port)
        environment |= {"RUNNER_CACHE": str(cache), "RUNNER_LEASE_SECONDS": "4"}
        words = ["train", f"run.dir=s3://runs/{run}", f"loader.workers={workers}"]
        while True:
            if self.random.random() < 0.8:
                shutil.rmtree(cache, ignore_errors=True)
            process = subprocess.Popen(
                [sys.executable, "-m", "runner", *words, *self.local.settings],
                **{"cwd": self.folder, "env": environment, "start_new_session": True},
                **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True},
            )
            way = self._kill(process) if self.kills < until_kills else None
            said = process.communicate(timeout=600)[0]
            if process.returncode not in (0, -9, -15, 143) or "damaged" in said or "gap" in said:
                sys.exit(f"{run} exited with {process.returncode}:\n{said}")
            steps = [int(key[-20:-12]) for key in self._keys(f"{run}/checkpoints/")]
            if max(steps, default=0) < reached:
                sys.exit(f"{run} has lost its checkpoint of step {reached}.")
            reached = max(steps, default=0)
            if "interrupted" in said and f" {reached:,} steps" not in said:
                sys.exit(f"{run} says that it has saved, but the bucket is at {reached}:\n{said}")
            if process.returncode == 0:
                return
            self.tally[way or ""] += 1

    def _kill(self, process: subprocess.Popen[str]) -> str:
        way = self.random.choices(list(WAYS), list(WAYS.values()))[0]
        for _ in range(0 if way == "kill while starting" else self.random.randint(1, 3)):
            self._was_uploading = False
            while process.poll() is None and not self._was_uploading:
                time.sleep(0.001)
        longest = {"kill while uploading": 0.02, "kill while starting": 6}.get(way, 1)
        time.sleep(self.random.uniform(0, longest))
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM if way == "SIGTERM" else signal.SIGKILL)
        return way

    def outcome(self, run: str) -> dict[str, object]:
        """What the bucket holds, as another client than runner's reads it."""
        for key in self._keys(f"{run}/"):
            (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
            self.s3.download_file("runs", key, self.folder / key)
        return self.described(run)

    def described(self, run: str) -> dict[str, object]:
        """Only the last checkpoint counts, as a kill may come before an earlier one is sent."""
        saved = sorted(path.name[5:13] for path in (self.folder / run).glob("checkpoints/*"))
        print(f"{run} has checkpoints of the steps {', '.join(saved)}")
        return self.local.outcome(run) | {"the last checkpoint": saved[-1]}

    def _keys(self, prefix: str) -> list[str]:
        found = self.s3.list_objects_v2(Bucket="runs", Prefix=prefix).get("Contents", [])
        return [each["Key"] for each in found if not each["Key"].endswith("/")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=150, help="the length of each run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not shutil.which("weed"):
        sys.exit("This needs SeaweedFS's `weed` on the PATH. conda-forge has it, as seaweedfs.")
    with tempfile.TemporaryDirectory() as folder, seaweed(Path(folder)) as port:
        bench = Bench(Path(folder), port, options.epochs, options.seed)
        bench.local.complete("unbroken", workers=0, until_kills=0)
        chaos.compare(bench, bench.described("unbroken"), options.kills)


if __name__ == "__main__":
    main()
