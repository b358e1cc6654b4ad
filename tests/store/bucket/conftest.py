import json
import secrets
import subprocess
import sys

import pytest
from safetensors.numpy import load

from scripts import s3_proxy

SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer

logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="session")
def s3_port():
    pytest.importorskip("obstore")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        yield int(server.stdout.readline())


class Bucket:
    """An empty bucket. runner reaches it through `proxy`, and the test through boto3."""

    def __init__(self, project, port, monkeypatch):
        self.project, self.name, self._monkeypatch = project, secrets.token_hex(6), monkeypatch
        self.proxy = s3_proxy.Proxy(port)
        self._set(**s3_proxy.environment(self.proxy.port), RUNNER_LEASE_SECONDS="2")
        self.s3 = pytest.importorskip("boto3").client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self.s3.create_bucket(Bucket=self.name)
        self.move_to("first")

    def _set(self, **variables):
        self.project.env |= variables
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)

    def move_to(self, machine):
        """Later commands have only that machine's cache."""
        self.cache = self.project.path / ".machines" / machine
        self._set(RUNNER_CACHE=str(self.cache))
        self.proxy.served.clear()

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def names(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [
            each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", [])
        ]

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.s3.put_object(Bucket=self.name, Key=key, Body=content)

    def json(self, key):
        return json.loads(self.get(key))

    def served(self, method):
        """The objects that runner has asked for, or written, since the last move."""
        paths = (path for used, path in self.proxy.served if used == method and "?" not in path)
        return [path.removeprefix(f"/{self.name}/") for path in paths]

    def assert_same(self, key, folder):
        """The run in the bucket has the bits of a local one."""
        assert self.get(f"{key}/metrics.jsonl") == (folder / "metrics.jsonl").read_bytes()
        result = self.project.read_json(folder / "result.json") | {"dir": self / key, "seconds": 0}
        assert self.json(f"{key}/result.json") | {"seconds": 0} == result
        self.assert_same_tensors(key, folder)

    def assert_same_tensors(self, key, folder):
        for which in ("best", "last"):
            tensors = load(self.get(f"{key}/weights/{which}.safetensors"))
            found = {name: tensor.tobytes() for name, tensor in tensors.items()}
            assert found == self.project.weights(folder, which)
        local = (path.relative_to(folder) for path in folder.glob("checkpoints/**/*.safetensors"))
        saved = [name for name in self.names(f"{key}/") if name.startswith("checkpoints/")]
        assert saved == sorted(map(str, local))


@pytest.fixture
def bucket(project, s3_port, monkeypatch):
    made = Bucket(project, s3_port, monkeypatch)
    yield made
    made.proxy.close()
