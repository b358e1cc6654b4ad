"""`data.augment`, `data.transform`, the cache of whole photos, and transparency."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from runner.common.findings import CheckError
from runner.data.array_data import ArrayData
from runner.domains.vision.augment import augmented, random_boxes
from runner.domains.vision.images import ImagePreprocessing, load_images
from runner.errors import ConfigError

ALL = ["resized_crop", "flip", "trivial", "erase"]
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Wide JPEGs, of which red runs from left to right and green from top to bottom."""
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "cache"))
    y, x = np.mgrid[0:255:160j, 0:255:320j]
    for row in range(20):
        (folder := tmp_path / "photos" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.dstack([x, y, np.full_like(x, 4 * row + 150 * (row % 2))]).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{row}.jpg", quality=95)
    return tmp_path / "photos"


def draw(data, rows):
    noise = torch.rand(len(rows), data.augment.draws, generator=torch.Generator().manual_seed(0))
    return data.take(torch.tensor(rows), noise), noise


def test_crops_come_from_the_whole_photo_at_twice_the_size(photos):
    splits = load_images(photos, size=32, mean=0, std=1, augment=["resized_crop"])
    assert {photo.shape for photo in splits.train.photos} == {(64, 128, 3)}
    red = draw(splits.train, [0] * 100)[0][0][:, 0]
    assert red.min() < 0.03 and red.max() > 0.97
    assert 0.24 < splits.val[0][0][0].min() < splits.val[0][0][0].max() < 0.76
    assert load_images(photos, size=100, augment="resized_crop").train.photos[0].shape[0] == 160


@pytest.mark.parametrize("size", [(300, 400), (1, 1), (10, 500)])
def test_boxes_fit_and_have_the_asked_shapes(size):
    sizes = np.tile(size, (2000, 1))
    boxes = random_boxes(np.arange(2000, dtype=np.uint64), "crop", sizes, (0.25, 1), 4 / 3)
    height, width = (boxes[:, 2:] - boxes[:, :2]).T
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= size).all() and height.min() > 0
    assert abs(np.log(width / height)).max() < np.log(4 / 3) + 0.01
    if size == (300, 400):
        assert 0.245 < (height * width).min() / 120_000 < 0.26


def test_a_row_does_not_depend_on_its_batch(photos):
    data = load_images(photos, size=32, augment=ALL, crop=2).train
    (images, _), noise = draw(data, [3] * 60)
    assert len(images.flatten(1).unique(dim=0)) == 60 and images.is_contiguous()
    for image, own in zip(images, noise, strict=True):
        assert torch.equal(data.take(torch.tensor([3]), own[None])[0][0], image)


def test_flips_and_erasing_have_their_chances(photos):
    data = load_images(photos, size=16, augment={"flip": 0.2, "erase": 0.6}).train
    images, plain = draw(data, [0] * 1000)[0][0], data[0][0]
    kept = images != 0
    as_it_was, mirrored = (
        ((images == x) | ~kept).flatten(1).all(1) for x in (plain, plain.flip(2))
    )
    assert (as_it_was ^ mirrored).all()
    assert mirrored.float().mean() == pytest.approx(0.2, abs=0.04)
    assert kept.flatten(1).all(1).float().mean() == pytest.approx(0.4, abs=0.05)


def test_masks_move_with_their_images():
    masks = torch.zeros(1, 48, 48, dtype=torch.int16)
    masks[0, 5:30, 10:25] = 1
    data = ArrayData(((60 + 120 * masks[:, None]).byte(), masks))
    (images, moved), _ = draw(augmented(data, ALL, void=-100), [0] * 200)
    assert moved.dtype == torch.int16 and set(moved.unique().tolist()) == {-100, 0, 1}
    assert (images[:, 0][moved == -100] < 30).float().mean() > 0.99
    agreement = []
    for image, mask in zip(images[:, 0].float(), moved, strict=True):
        levels = torch.stack([image[mask == label].median() for label in (0, 1)])
        if (levels[0] - levels[1]).abs() > 10:
            agreement.append(((image[..., None] - levels).abs().argmin(2) == mask)[mask >= 0])
    assert len(agreement) > 150 and torch.cat(agreement).float().mean() > 0.985


def flip(image):
    return ImageOps.mirror(image) if np.random.rand() < 0.5 else image


def normalised(image):
    pixels = torch.tensor(np.array(flip(image))) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (flip, {"size": [128, 128], "resize": "crop"}),
        (lambda x: np.array(flip(x)) / 255, {"size": [128, 128]}),
        (lambda x: x.flip(2) if torch.rand(1) < 0.5 else x.clone(), {"channels": 3}),
        (lambda x: flip(x).convert("L"), {"channels": 1}),
        (lambda x: normalised(x.resize((40, 32))), {"size": [32, 40], "resize": "stretch"}),
        (lambda x: normalised(ImageOps.fit(x, (40, 40))), {"mean": MEAN, "std": STD}),
        (lambda x: flip(ImageOps.pad(x, (64, 64))), {"resize": "pad"}),
        (lambda x: flip(x.resize((96, 48)).crop((30, 6, 66, 42))), {"crop_fraction": 0.75}),
    ],
)
def test_validation_and_predict_follow_a_users_transform(photos, transform, expected):
    splits = load_images(photos, transform=transform, split={"val": 0})
    described = splits.preprocessing.describe()
    assert {key: described[key] for key in expected} == expected
    new = next(ImagePreprocessing.from_description(described).inputs(photos / "a/0.jpg", 1)).values
    (images, _), noise = draw(splits.train, [0] * 20)
    gaps = torch.stack([(images - each).abs().mean((1, 2, 3)) for each in (new, new.flip(3))])
    assert gaps.min(0).values.max() < 0.03 and len(gaps.argmin(0).unique()) == 2
    assert torch.equal(splits.train.take(torch.tensor([0]), noise[7:8])[0][0], images[7])


def test_a_transform_may_make_grey_images_grey(photos):
    def three_greys(image):
        return normalised(image.convert("L").convert("RGB").resize((16, 16)))

    with pytest.raises(CheckError, match="always changes the colours"):
        load_images(photos, transform=three_greys)
    for file in photos.rglob("*.jpg"):
        Image.open(file).convert("L").save(file)
    assert load_images(photos, transform=three_greys).preprocessing.describe()["mean"] == MEAN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": normalised, "mean": 0.5}, r"mean=\[0.5, 0.4, 0.3\], but data.mean"),
        ({"transform": lambda x: x.resize((40, 40)), "size": 32}, "but data.size is 32"),
        ({"transform": lambda x: np.array(x)[..., ::-1]}, "always changes the colours"),
        ({"transform": lambda x: x.crop((0, 0, 40, 40))}, "only small parts"),
        ({"transform": lambda x: x.rotate(np.random.default_rng().random() * 90)}, "same seed"),
        ({"transform": lambda x: normalised(x) + torch.randn(1) / 9}, "unclear values"),
        ({"transform": lambda x: x.missing}, "fails on a PIL image"),
        ({"transform": flip, "augment": ["flip"]}, "only one"),
        ({"augment": ["flips"]}, "Did you mean 'flip'"),
        ({"augment": {"erase": 25}}, "from 0 to 1"),
    ],
)
def test_a_mismatch_stops_the_run(photos, options, message):
    with pytest.raises((CheckError, ConfigError), match=message):
        load_images(photos, **options)


@pytest.mark.parametrize(
    ("inks", "ground"), [((255, 255), 0), ((0, 0), 255), ((255, 0), 128), ((128, 90), 255)]
)
def test_ink_on_a_clear_ground_stays(photos, inks, ground):
    pixels = np.zeros((8, 8, 2), np.uint8)
    pixels[1], pixels[2] = (inks[0], 255), (inks[1], 255)
    Image.fromarray(pixels).save(file := photos.parent / "ink.png")
    for background, level in (("auto", ground), ("white", 255)):
        reader = load_images(photos, size=8, mean=0, std=1, background=background).preprocessing
        reopened = ImagePreprocessing.from_description(reader.describe())
        column = next(reopened.inputs(file, 1)).values[0, 0, :3, 0] * 255
        assert column.round().tolist() == [level, *inks]


RECIPE = ["data=images", "data.path=photos", "data.size=16", "model=cnn", "loader.batch_size=5"]
RECIPE += ["data.augment=[resized_crop,flip,trivial,erase]", "task.mixup=0.8", "task.cutmix=1"]
RECIPE += ["optimizer=sgd", "optimizer.layer_decay=0.75", "freeze=[features]", "unfreeze_at=1"]
RECIPE += ["trainer.steps=10"]


@pytest.mark.slow
def test_the_recipe_resumes_and_is_the_same_in_workers_and_two_processes(photos, project):
    project.run("train", *RECIPE, "run.dir=whole")
    project.run("train", *RECIPE, "run.dir=parts", "trainer.steps=6", "loader.workers=2")
    project.run("resume", "parts", "trainer.steps=10")
    assert project.weights("parts") == project.weights("whole")
    project.run("train", *RECIPE, "run.dir=two", "trainer.devices=2")
    for name, values in project.weights("two").items():
        pair = (np.frombuffer(each, "f4") for each in (values, project.weights("whole")[name]))
        np.testing.assert_allclose(*pair, atol=1e-5)
    project.run("predict", "whole", "photos/a/0.jpg", "-o", "labels.csv")
    assert '"0.jpg","a"' in (project.path / "labels.csv").read_text()
    project.run("preview", *RECIPE, "-o", "sheet.png")
    assert (project.path / "sheet.png").exists()
