import gzip
import hashlib
import http.server
import re
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from runner.domains.vision import mnist
from runner.domains.vision.mnist import has_content, load_mnist
from runner.errors import ConfigError, DataError

RNG = np.random.default_rng(0)
X, X_TEST = (RNG.integers(0, 256, (rows, 28, 28), dtype=np.uint8) for rows in (50, 10))
Y, Y_TEST = np.arange(50, dtype=np.uint8) % 10, np.arange(10, dtype=np.uint8)[::-1]
CONTENT = {
    name: struct.pack(f">{a.ndim + 1}I", 0x800 + a.ndim, *a.shape) + a.tobytes()
    for name, a in zip(mnist.FILES.values(), (X, Y, X_TEST, Y_TEST), strict=True)
}
LABELS = "train-labels-idx1-ubyte.gz"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RUNNER_CACHE", str(folder))
    return folder


def write(folder, rename=str, pack=gzip.compress):
    for name, content in CONTENT.items():
        (folder / rename(name)).parent.mkdir(parents=True, exist_ok=True)
        (folder / rename(name)).write_bytes(pack(content))
    return folder


def everything(data):
    return data.take(torch.arange(len(data)))


def test_the_test_files_are_the_test_split_scaled_by_the_training_part(tmp_path):
    splits = load_mnist("fashion_mnist", write(tmp_path), split={"val": 0.2, "test": 0.5})
    assert [len(data) for data in splits.values()] == [40, 10, 10]
    assert splits.classes[9] == "Ankle boot" and splits.train.augment is None
    trained = X[splits.train.rows]
    images, labels = everything(splits.test)
    np.testing.assert_allclose(images[:, 0], (X_TEST - trained.mean()) / trained.std(), atol=1e-5)
    assert labels.tolist() == Y_TEST.tolist()


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (lambda name: name[:-3], bytes),
        (str, bytes),  # A browser unpacked it and kept the name.
        (lambda name: f"MNIST/raw/{name}", gzip.compress),
        (lambda name: name[:-3].replace("-idx", ".idx"), bytes),
        (lambda name: f"{name[:-3]}/{name[:-3]}", bytes),
        (lambda name: f"emnist-digits-{name}".replace("t10k", "test").upper(), gzip.compress),
    ],
)
def test_the_usual_spellings_are_the_same_data(tmp_path, rename, pack):
    plain = load_mnist(path=write(tmp_path / "plain"))
    assert load_mnist(path=write(tmp_path / "other", rename, pack)).fingerprint == plain.fingerprint


def test_two_data_sets_in_one_folder_are_not_guessed_between(tmp_path):
    write(tmp_path / "MNIST/raw")
    write(tmp_path / "FashionMNIST/raw")
    with pytest.raises(DataError, match="more than one data set"):
        load_mnist(path=tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, f"lacks {LABELS}"),
        (b"<html>", "not an IDX file of labels"),
        (CONTENT[LABELS][:-1], "shorter than the 50 labels"),
        (gzip.compress(CONTENT[LABELS], mtime=0)[:-12], "can't be read"),
        (CONTENT["t10k-labels-idx1-ubyte.gz"], "50 images, but .* 10 labels"),
        (CONTENT[LABELS][:-1] + b"\x0c", "label 12.*data.classes"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    file = write(tmp_path) / LABELS
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(DataError, match=message):
        load_mnist(path=tmp_path)


def test_files_and_arrays_are_predicted_like_the_test_split(tmp_path):
    splits = load_mnist("fashion_mnist", write(tmp_path / "idx"))
    images, labels = everything(splits.test)
    (tmp_path / "png").mkdir()
    for number, pixels in enumerate(X_TEST):
        Image.fromarray(pixels).convert("RGB").save(tmp_path / f"png/{number}.png")
    np.save(tmp_path / "flat.npy", X_TEST.reshape(10, -1).astype(np.int64))
    np.save(tmp_path / "fractions.npy", X_TEST[:, None] / 255)
    np.savez(tmp_path / "both.npz", x=X_TEST[..., None], y=Y_TEST)
    for name in ("png", "flat.npy", "fractions.npy", "both.npz", "idx/t10k-images-idx3-ubyte.gz"):
        batches = splits.preprocessing.inputs(tmp_path / name, 4)
        assert torch.equal(torch.cat([batch.values for batch in batches]), images), name
    for name in ("both.npz", "idx"):
        found = everything(splits.preprocessing.labelled(tmp_path / name))
        assert torch.equal(found[0], images) and torch.equal(found[1], labels)
    np.save(tmp_path / "normalised.npy", images)
    with pytest.raises(DataError, match="raw pixels"):
        next(splits.preprocessing.inputs(tmp_path / "normalised.npy", 4))


@pytest.fixture
def server(monkeypatch):
    """A mirror on loopback. The first folder in the address says how it misbehaves."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, manner, name = self.path.split("/")
            self.server.requests.append(self.path)
            body = gzip.compress(CONTENT[name] + b"!" * (manner == "altered"))
            self.send_response(404 if manner == "missing" else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:100] if manner == "cut" else body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        digests = tuple(hashlib.sha256(content).hexdigest() for content in CONTENT.values())
        mirrors = (f"{server.url}/missing", f"{server.url}/good/")
        source = mnist.Source(tuple("0123456789"), mirrors, digests)
        monkeypatch.setitem(mnist.SOURCES, "mnist", source)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_concurrent_runs_download_once_from_the_mirror_that_works(server, cache, capsys):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: load_mnist(), range(3)))
    assert all(everything(run.test)[1].tolist() == Y_TEST.tolist() for run in runs)
    assert [path for path in server.requests if "good" in path] == [f"/good/{n}" for n in CONTENT]
    output = capsys.readouterr()
    assert not output.out and "Downloading" in output.err

    server.requests.clear()
    (cache / "downloads/mnist" / LABELS).write_bytes(b"damaged")
    assert load_mnist(url=f"{server.url}/good").fingerprint == runs[0].fingerprint
    assert server.requests == [f"/good/{LABELS}"]


def test_a_terminal_shows_a_progress_bar(server, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    load_mnist()
    assert re.search(r"([\d.]+)/\1 (kB|KiB)", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("manner", "reason"),
    [("altered", "checksum is wrong"), ("cut", "closed after 100"), ("missing", "HTTP 404")],
)
def test_a_failed_download_leaves_nothing(server, cache, manner, reason):
    with pytest.raises(DataError, match=f"(?s){reason}.*data.path"):
        load_mnist(url=f"{server.url}/{manner}")
    assert {file.suffix for file in cache.glob("downloads/mnist/*")} <= {".lock"}


def test_being_offline_is_explained(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError, match="(?s)could not be downloaded.*refused.*data.path"):
        load_mnist()
    with pytest.raises(ConfigError, match="use data.path"):
        load_mnist(url="some/folder")


def test_the_checksums_match_debians_files():
    source = mnist.SOURCES["fashion_mnist"]
    if not source.installed.is_dir():
        pytest.skip("dataset-fashion-mnist is not installed")
    for name, sha256 in zip(CONTENT, source.sha256, strict=True):
        assert has_content(source.installed / name, sha256)
