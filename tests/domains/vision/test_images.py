import csv
import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner.common import findings
from runner.common.findings import CheckError
from runner.domains.vision import pixels as decoding
from runner.domains.vision.images import ImagePreprocessing, load_images
from runner.domains.vision.pixels import ImageFormat
from runner.errors import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RUNNER_CACHE", str(folder))
    return folder


def fill(root, *folders, count=5, shape=(8, 8, 3), top=256):
    for folder in folders:
        rng = np.random.default_rng(list(folder.encode()))
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(0, top, shape, dtype=np.uint8)
            Image.fromarray(pixels).save(root / folder / f"{number}.png")
    return root


def everything(data):
    return data.take(torch.arange(len(data)))


def sizes(splits):
    return {name: len(data) for name, data in splits.items()}


def test_class_folders_are_dealt_into_stratified_splits(tmp_path):
    splits = load_images(fill(tmp_path, "10", "9", count=10), split={"test": 0.2})
    assert (splits.classes, splits.outputs) == (["9", "10"], 2)
    assert splits.tables["Images (8x8, RGB)"]["rows"] == [["9", 6, 2, 2], ["10", 6, 2, 2]]
    images, labels = everything(splits.train)
    assert (images.shape, labels.dtype) == ((12, 3, 8, 8), torch.int64)


def test_a_regression_learns_only_the_numbers_that_name_the_folders(project):
    def train(*names):
        words = ["data=images", f"data.path={fill(Path(f'to{names[-1]}'), *names)}"]
        words += ["task=regression", "model.outputs=1", "trainer.steps=1"]
        return runner.train(words, quiet=True)

    with pytest.raises(CheckError, match="would learn 1 for '35'"):
        train("0", "35")
    assert train("0", "1", "2").status == "finished"


def test_statistics_and_size_come_from_the_training_split_alone(tmp_path):
    fill(tmp_path, "train/a", "train/b", top=60, shape=(6, 10))
    fill(tmp_path, "val/a", "val/b", shape=(30, 20, 3))
    splits = load_images(tmp_path)
    pixels = np.array([Image.open(f) for f in sorted(tmp_path.glob("train/*/*"))]) / 255
    expected = (pixels - pixels.mean()) / pixels.std()
    np.testing.assert_allclose(everything(splits.train)[0][:, 0], expected, atol=1e-5)
    assert everything(splits.val)[0].mean() > 3


def test_given_statistics_are_used(tmp_path):
    fill(tmp_path, "a", "b", shape=(8, 8))
    splits = load_images(tmp_path, mean=[0, 0.5, 1], std=0.5, split={"val": 0})
    pixels = np.asarray(Image.open(tmp_path / "a/0.png")) / 255
    expected = [pixels * 2, pixels * 2 - 1, pixels * 2 - 2]
    np.testing.assert_allclose(splits.train[0][0], expected, atol=1e-6)


def test_only_training_is_augmented(tmp_path):
    splits = load_images(fill(tmp_path, "a", "b"), flip=True)
    row, noise = torch.tensor([0]), torch.zeros(1, 3)
    assert torch.equal(splits.train.take(row, noise)[0], splits.train.take(row)[0].flip(3))
    assert torch.equal(splits.val.take(row, noise)[0], splits.val.take(row)[0])


def test_an_untidy_collection_gives_the_same_data_as_a_tidy_one(tmp_path):
    tidy = fill(tmp_path / "tidy", "train/cat", "train/\xe9lan", "val/\xe9lan")
    root = tmp_path / "untidy" / "archive"
    shutil.copytree(tidy / "train/cat", root / "Training/Training/cat/day 1")
    shutil.copytree(tidy / "train/\xe9lan", root / "Training/Training/e\u0301lan")
    shutil.copytree(tidy / "val/\xe9lan", root / "valid_set/\xc9lan")
    fill(root, "test", "../__MACOSX/archive", "Training/Training/.ipynb_checkpoints")
    cat = root / "Training/Training/cat"
    (cat / "day 1/4.png").rename(cat / "day 1/4.JPEG")
    (cat / "again").symlink_to(cat)
    for name in ("._0.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (cat / name).write_text("litter")
    with findings.recording() as found:
        untidy = load_images(root.parent)
    [(check, unlabelled)] = found
    assert check is None
    assert "not used as the test split" in unlabelled
    clean = load_images(tidy)
    assert (untidy.classes, untidy.fingerprint) == (["cat", "\xe9lan"], clean.fingerprint)
    assert torch.equal(everything(untidy.train)[0], everything(clean.train)[0])
    assert everything(untidy.val)[1].tolist() == [1] * 5


def test_train_can_be_a_class(tmp_path):
    assert load_images(fill(tmp_path, "bus", "train")).classes == ["bus", "train"]


def test_classes_may_have_kinds_of_their_own(tmp_path):
    fill(tmp_path, "bus/school", "car/estate", "train/freight", "train/metro", count=2)
    assert load_images(tmp_path).classes == ["bus", "car", "train"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/cat", "train/dog", "new"], "data.path=.*train"),
        (["train/train/cat", "train/train/dog", "more/cat"], "data.path=.*train"),
        (["fold1/cat", "fold1/dog", "fold2/cat"], "data.path=.*fold1"),
        (["cat", "dog", "test"], "test would be a class beside cat, dog"),
        (["cat", "dog", "dev/cat"], "dev would be a class"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "mixed as one class"),
    ],
)
def test_a_split_is_not_taken_for_a_class(tmp_path, folders, message):
    with pytest.raises(CheckError, match=f"(?s){message}.*split_as_class"):
        load_images(fill(tmp_path, *folders, count=2))


@pytest.mark.parametrize(
    "names",
    [
        ["train/a/9.heic"],
        ["train/a/9.png_large"],
        ["holdout/a/9.png"],
        [f"train/{number}.png" for number in range(4)],
    ],
)
def test_images_are_not_left_out_silently(tmp_path, names):
    fill(tmp_path, "train/a", "train/b", "val/a", "plots")
    for name in ("preview.png", "train/preview.png", "train/a/0.dng"):  # These are no loss.
        shutil.copy(tmp_path / "plots/0.png", tmp_path / name)
    assert sizes(load_images(tmp_path)) == {"train": 10, "val": 5}
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "plots/0.png", tmp_path / name)
    with pytest.raises(CheckError, match="images_left_out"):
        load_images(tmp_path)


def test_deep_images_go_with_bytes_only_on_the_same_scale(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**12, (8, 8), np.uint16)
    Image.fromarray(values * 16).save(fill(tmp_path, "a", "b") / "a/deep.png")
    assert sum(sizes(load_images(tmp_path)).values()) == 11
    Image.fromarray(values).save(tmp_path / "a/deep.png")
    with pytest.raises(CheckError, match="mixed_bit_depths"):
        load_images(tmp_path)


def test_a_test_folder_is_kept_and_val_is_cut_from_train(tmp_path):
    splits = load_images(fill(tmp_path, "train/a", "train/b", "test/a"))
    assert sizes(splits) == {"train": 8, "val": 2, "test": 5}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["."], "no class folders"),
        (["cat"], "only the class folder 'cat'"),
        (["train", "test"], "train has images but no class folders"),
        (["val/a", "test/a"], "no folder named train"),
        (["train/cat", "train/dog", "val/cat", "val/dogs"], "Did you mean 'dog'"),
        (["train/a", "train/b", "val/a", "valid/a"], "look like the val split"),
        ([], "has no images"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, folders, message):
    with pytest.raises(DataError, match=message):
        load_images(fill(tmp_path, *folders, count=1))


@pytest.mark.parametrize(
    "setting",
    [
        {"size": 0},
        {"size": 5000},
        {"size": "64x64"},
        {"size": [1, 2, 3]},
        {"channels": 2},
        {"resize": "fit"},
        {"mean": 127},
        {"std": 0},
        {"mean": [0.1, 0.2]},
    ],
)
def test_a_wrong_setting_is_named(tmp_path, setting):
    with pytest.raises(ConfigError, match=f"data.{next(iter(setting))}"):
        load_images(fill(tmp_path, "a", "b"), **setting)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (palette(), "a.gif", {}, [10, 20, 30]),
        (palette(), "a.png", {"transparency": 1}, [255] * 3),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 51)), "a.png", {}, [204, 204, 255]),
        (Image.new("LA", (4, 4), (0, 0)), "a.png", {}, [255] * 3),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "a.jpg", {}, [0, 255, 255]),
        (Image.new("I;16", (4, 4), 257 * 100), "a.png", {}, [100] * 3),
        (Image.new("I;16B", (4, 4), 257 * 100), "a.tif", {}, [100] * 3),
        (Image.new("F", (4, 4), 0.2), "a.tif", {}, [51] * 3),
        (Image.new("1", (4, 4), 1), "a.bmp", {}, [255] * 3),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "a.webp", {"lossless": True}, [1, 2, 3]),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    assert ImageFormat(2, 2, 3).read(tmp_path / name)[:, 0, 0].tolist() == colour


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (3, 2), (8, 3)])
def test_exif_rotation_is_undone(tmp_path, suffix, orientation, turns):
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.rot90(upright, turns)).save(tmp_path / name / f"0.{suffix}", exif=exif)
    splits = load_images(tmp_path, mean=0, std=1, split={"val": 0})
    np.testing.assert_allclose(splits.train[0][0][0] * 255, upright, atol=2)


def test_crop_pad_and_stretch():
    wide = Image.fromarray(np.array([[10, 10, 20, 20, 30, 30, 40, 40]] * 4, np.uint8))
    crop, pad, stretch = (
        ImageFormat(4, 4, 1, resize, resample="box").convert(wide)[0].tolist()
        for resize in ("crop", "pad", "stretch")
    )
    assert crop == [[20, 20, 30, 30]] * 4
    assert stretch == [[10, 20, 30, 40]] * 4
    assert pad == [[0] * 4, *stretch[:2], [0] * 4]
    assert ImageFormat(2, 2, 1, "crop", 0.5, "box").convert(wide)[0].tolist() == [[20, 30]] * 2


def enormous(png):
    header = b"IHDR" + struct.pack(">II", 11_000, 11_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda png: b"", "empty"),
        (lambda png: b"<html>Not found</html>", "not an image"),
        (lambda png: png[:100], "truncated"),
        (enormous, "11000x11000, and the limit"),
    ],
)
def test_an_unreadable_image_is_named_and_skipped_only_on_request(tmp_path, damage, reason):
    bad = fill(tmp_path, "a", "b") / "b/3.png"
    bad.write_bytes(damage(bad.read_bytes()))
    with pytest.raises(DataError, match=rf"3\.png \(.*{reason}.*\n.*skip_unreadable=true"):
        load_images(tmp_path)
    with findings.recording() as found:
        skipped = load_images(tmp_path, skip_unreadable=True)
    assert "3.png" in found[0][1]
    bad.unlink()
    assert torch.equal(everything(skipped.train)[0], everything(load_images(tmp_path).train)[0])


def test_copies_stay_in_one_split_whatever_their_format(tmp_path):
    for file in list(fill(tmp_path, "a", "b", count=10).glob("*/*")):
        Image.open(file).save(file.with_suffix(".bmp"))
    splits = load_images(tmp_path).values()
    train, val = ({x.numpy().tobytes() for x in everything(data)[0]} for data in splits)
    assert (len(train), len(val), train & val) == (16, 4, set())


def test_the_cache_follows_content_and_settings(tmp_path, cache):
    def entries():
        return len(list(cache.glob("prepared/images-*/index.json")))

    first = load_images(fill(tmp_path / "one", "a", "b"))
    root = (tmp_path / "one").rename(tmp_path / "two")
    assert load_images(root, flip=True, split={"seed": 1}).fingerprint == first.fingerprint
    assert entries() == 1
    load_images(root, size=4)
    assert entries() == 2
    (root / "a/4.png").rename(root / "b/!.png")  # The same order of files, with another label.
    assert load_images(root).fingerprint != first.fingerprint
    Image.new("RGB", (8, 8)).save(root / "a/0.png")
    assert load_images(root, mean=0, std=1, split={"val": 0}).train[0][0].max() == 0


def test_a_large_collection_goes_through_the_disk_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "IN_MEMORY_BYTES", 0)
    splits = load_images(fill(tmp_path, "a", "b"), mean=0, std=1, split={"val": 0})
    pixels = np.asarray(Image.open(tmp_path / "b/4.png")).transpose(2, 0, 1)
    np.testing.assert_allclose(splits.train[9][0] * 255, pixels, atol=1e-4)
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(DataError, match="needs 0.3 GB of disk.*Lower data.size"):
        load_images(tmp_path, size=2048)


def test_a_saved_description_repeats_the_preprocessing(tmp_path):
    fill(tmp_path, "train/a", "train/b", shape=(20, 30, 3))
    fill(tmp_path, "val/b", shape=(40, 9))
    splits = load_images(tmp_path, size=[6, 7], resize="pad", resample="bicubic", crop=2)
    description = json.loads(json.dumps(splits.preprocessing.describe()))
    saved = ImagePreprocessing.from_description(description)
    images, labels = everything(splits.val)
    batches = list(saved.inputs(tmp_path / "val", 3))
    assert torch.equal(torch.cat([batch.values for batch in batches]), images)
    assert batches[1].keys == {"file": ["b/3.png", "b/4.png"]}
    (one,) = saved.inputs(tmp_path / "val/b/2.png", 3)
    assert torch.equal(one.values[0], images[2]) and one.keys == {"file": ["2.png"]}
    assert all(map(torch.equal, everything(saved.labelled(tmp_path / "val")), (images, labels)))
    with pytest.raises(DataError, match="several splits"):
        saved.labelled(tmp_path)


def png_16(values, colour_type):
    """Pillow writes no 16-bit colour."""
    height, width = values.shape[:2]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff_48(values, deflate):
    height, width = values.shape[:2]
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if deflate else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels


def saved(values, kind):
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind)
    return file.getvalue()


def opaque(values):
    return np.dstack([values, np.full(values.shape[:2], 65535)])


@pytest.mark.parametrize(
    ("name", "channels", "encode"),
    [
        ("grey.png", 1, lambda v: png_16(v, 0)),
        ("grey_alpha.png", 1, lambda v: png_16(opaque(v), 4)),
        ("rgb.png", 3, lambda v: png_16(v, 2)),
        ("rgba.png", 3, lambda v: png_16(opaque(v), 6)),
        ("rgb.tif", 3, lambda v: tiff_48(v, deflate=False)),
        ("deflated.tif", 3, lambda v: tiff_48(v, deflate=True)),
        ("rgb.ppm", 3, lambda v: b"P6 6 4 65535 " + v.astype(">u2").tobytes()),
        ("signed.tif", 1, lambda v: saved(v[..., 0].astype(np.int32) - 300, "TIFF")),
        ("float.tif", 1, lambda v: saved(v[..., 0].astype(np.float32) * 3.5, "TIFF")),
    ],
)
def test_deep_images_keep_every_level(tmp_path, name, channels, encode):
    values = np.random.default_rng(0).integers(200, 320, (2, 4, 6, channels))
    for folder, image in zip("ab", values, strict=True):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_bytes(encode(image))
    splits = load_images(tmp_path, split={"val": 0})
    expected = ((values - values.mean((0, 1, 2))) / values.std((0, 1, 2))).transpose(0, 3, 1, 2)
    np.testing.assert_allclose([splits.train[row][0] for row in (0, 1)], expected, atol=2e-3)

    reopened = ImagePreprocessing.from_description(splits.preprocessing.describe())
    (batch,) = reopened.inputs(tmp_path, 8)
    np.testing.assert_allclose(batch.values, expected, atol=2e-3)


def test_a_run_learns_and_predicts_what_only_the_low_bits_hold(project):
    values = np.random.default_rng(0).integers(0, 40, (40, 8, 8)).astype(np.uint16)
    values[20:] += 60
    for row, image in enumerate(values):
        (folder := project.path / "scans" / "ab"[row // 20]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row:02}.png")
    np.save("new.npy", values[[0, 39, 1]])
    words = ["data=images", "data.path=scans", "optimizer.lr=0.02", "run.dir=r"]
    assert runner.train(words, quiet=True).metrics["val/error"] == 0
    runner.predict("r", "new.npy", "out.csv", quiet=True)
    assert [
        row["prediction"] for row in csv.DictReader(io.StringIO(Path("out.csv").read_text()))
    ] == [*"aba"]
    with pytest.raises(CheckError, match=r"set data\.mean=0\.0007\d+ data\.std=0\.0004"):
        load_images("scans", mean=0.5, std=0.25)
