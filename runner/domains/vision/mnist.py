"""`data=mnist` and `data=fashion_mnist`: IDX files from a folder, or else downloaded once."""

import gzip
import hashlib
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from runner.common import arguments
from runner.common.files.paths import cache_folder
from runner.data import inherited
from runner.data.cache import Prepared, cached, digest_files, progress_bar
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.domains.vision.augment import Steps, augmented
from runner.domains.vision.idx import find_idx, read_pair
from runner.domains.vision.images import ImagePreprocessing
from runner.domains.vision.pixels import ImageFormat
from runner.domains.vision.transforms import Normalise, crop_and_flip, pixel_sums
from runner.errors import ConfigError, DataError

TIMEOUT_SECONDS = 20
MAX_BYTES = 256 * 2**20
"""The limit on a download, packed or unpacked, which cuts off a wrong mirror."""
FILES = {
    ("train", "images"): "train-images-idx3-ubyte.gz",
    ("train", "labels"): "train-labels-idx1-ubyte.gz",
    ("test", "images"): "t10k-images-idx3-ubyte.gz",
    ("test", "labels"): "t10k-labels-idx1-ubyte.gz",
}


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    mirrors: tuple[str, ...]
    sha256: tuple[str, ...]
    """The digest of each unpacked file, in the order of `FILES`."""
    installed: Path | None = None


SOURCES = {
    "mnist": Source(
        tuple("0123456789"),
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist",
            "https://storage.googleapis.com/cvdf-datasets/mnist",
        ),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion_mnist": Source(
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        ),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
        Path("/usr/share/datasets/fashion-mnist"),  # Debian's dataset-fashion-mnist
    ),
}


def load_mnist(
    name: str = "mnist",
    path: str | Path | None = None,
    *,
    url: str | None = None,
    classes: Sequence[str] | None = None,
    crop: int = 0,
    flip: bool = False,
    augment: Steps = None,
    split: SplitOptions | None = None,
) -> Splits:
    """IDX files as splits. The official test set is kept; validation comes out of training.

    conf/data/mnist.yaml describes the options.
    """
    name = arguments.one_of("data.name", name, SOURCES)
    labels = [str(label) for label in classes or SOURCES[name].classes]
    files = _fetched(name, url) if path is None else _in_folder(Path(str(path)).expanduser())
    try:
        key = {"version": 1, "content": digest_files(files), "classes": len(labels)}
    except OSError as error:
        raise DataError(f"{error.filename} can't be read: {error.strerror}.") from error
    arrays, values = cached("idx", key, lambda: _prepare(files, len(labels)))

    _, _, height, width = arrays["x"].shape
    plan = SplitPlan.of(split)
    parts = plan.split(len(arrays["y"]), arrays["y"], has_test=True, inputs=[arrays["x"]])
    normalise = Normalise.fit(arrays["sums"][parts["train"]], height * width)
    if (old := inherited.preprocessing(ImagePreprocessing)) and old.form.channels == 1:
        normalise = old.normalise
    form = ImageFormat(height, width, 1, "pad", background="auto")
    preprocessing = ImagePreprocessing(form, normalise, labels)
    data = preprocessing.dataset(arrays["x"], arrays["y"]).subsets(parts)
    data["train"].augment = crop_and_flip(crop, flip, (height, width))
    data["train"] = augmented(data["train"], augment)
    data["test"] = preprocessing.dataset(arrays["x_test"], arrays["y_test"])
    return Splits(
        **data,
        outputs=len(labels),
        classes=labels,
        preprocessing=preprocessing.with_source_files(files),
        fingerprint=values["fingerprint"],
        vouched=list(parts),
    )


def download(urls: Sequence[str], target: Path, sha256: str, advice: str) -> Path:
    """`target`, fetched from the first address that has it unless it is there already."""
    if has_content(target, sha256):
        return target
    partial = target.with_name(f"{target.name}.partial")
    failures = []
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if has_content(target, sha256):
                return target  # Another run fetched it while this one waited.
            for url in urls:
                try:
                    _fetch(url, partial, target.name)
                    if not has_content(partial, sha256):
                        raise _UnusableError("the checksum is wrong, so the file was discarded")
                    return partial.replace(target)
                except _UnusableError as error:
                    failures.append(f"  {url}: {error}")
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(
            f"{target.name} can't be saved in {target.parent} ({error.strerror}). "
            "Set RUNNER_CACHE to a writable folder."
        ) from error
    raise DataError("\n".join([f"{target.name} could not be downloaded.", *failures, advice]))


def has_content(path: Path, sha256: str) -> bool:
    """Whether the file unpacks to this digest. Mirrors gzip the same content differently."""
    digest = hashlib.sha256()
    try:
        with gzip.open(path) as file:
            while file.tell() <= MAX_BYTES and (block := file.read(2**20)):
                digest.update(block)
    except (OSError, EOFError, zlib.error):
        return False
    return digest.hexdigest() == sha256


class _UnusableError(Exception):
    """One mirror did not give the file. The next may."""


def _fetch(url: str, partial: Path, title: str) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    print(f"Downloading {url}", file=sys.stderr, flush=True)
    with partial.open("wb", buffering=0) as file:
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                total = int(response.headers.get("Content-Length") or 0)
                with progress_bar(title, total or None, in_bytes=True) as advance:
                    while block := response.read(2**16):
                        advance(file.write(block))
                        if file.tell() > MAX_BYTES:
                            raise _UnusableError("the file is far larger than the real one")
        except (OSError, HTTPException, ValueError) as error:
            status = getattr(error, "code", None)
            reason = f"HTTP {status}" if status else getattr(error, "reason", error)
            raise _UnusableError(str(reason)) from error
        if file.tell() < total:
            raise _UnusableError(f"the connection closed after {file.tell():,} of {total:,} bytes")


def _prepare(files: list[Path], classes: int) -> Prepared[dict[str, str]]:
    x, y = read_pair(files[0], files[1], classes)
    x_test, y_test = read_pair(files[2], files[3], classes)
    if x.shape[1:] != x_test.shape[1:]:
        size, test_size = x.shape[2:], x_test.shape[2:]
        raise DataError(f"{files[0]} has images of {size}, but {files[2]} has {test_size}.")
    arrays = {"x": x, "y": y, "x_test": x_test, "y_test": y_test}
    # Hash the pixels, not the files, so that a run resumes on a copy that is packed differently.
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(array.data)
    return arrays | {"sums": pixel_sums(x)}, {"fingerprint": digest.hexdigest()}


def _in_folder(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. Set data.path to the folder with the four IDX files, "
            "or leave it out to download them."
        )
    found = find_idx(folder)
    if missing := [name for key, name in FILES.items() if key not in found]:
        raise DataError(
            f"{folder} lacks {', '.join(missing)} (gzipped or not). "
            "Add what is missing, or leave data.path out to download the files."
        )
    return [found[key] for key in FILES]


def _fetched(name: str, url: str | None) -> list[Path]:
    source = SOURCES[name]
    if url is not None and not str(url).startswith(("http://", "https://")):
        raise ConfigError(
            f"data.url must start with http:// or https://, but is '{url}'. "
            "For files on this machine, use data.path."
        )
    advice = (
        "Check the network, set data.path to a folder with the four files, or data.url to a mirror."
    )
    if source.installed:
        advice += "\nOn Debian and Ubuntu, `apt install dataset-fashion-mnist` provides them."
    files = []
    for file, sha256 in zip(FILES.values(), source.sha256, strict=True):
        if url is None and source.installed and has_content(source.installed / file, sha256):
            files.append(source.installed / file)
        else:
            urls = [f"{mirror.rstrip('/')}/{file}" for mirror in ([url] if url else source.mirrors)]
            files.append(download(urls, cache_folder() / "downloads" / name / file, sha256, advice))
    return files
