# ruff: noqa: ANN001, ANN002, ANN201
"""The checks that check_vision.py runs, in an environment with timm and torchvision."""

import subprocess
import sys

import albumentations as alb
import numpy as np
import pytest
import timm
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from safetensors.torch import load_file
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_images
from timm.optim import param_groups_layer_decay
from torchvision import transforms as v1
from torchvision.transforms import v2

import runner
from runner.common.findings import CheckError
from runner.domains.vision.augment import TRIVIAL, random_boxes, trivial
from runner.domains.vision.images import load_images
from runner.domains.vision.own_transform import OwnTransform
from runner.domains.vision.pixels import ImageFormat
from runner.experiment.assembly.fine_tuning import layer_ids

NAME = "resnet18.a1_in1k"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PHOTOS = [Image.fromarray(each) for each in load_sample_images().images]
rates = {}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "cache"))
    for row in range(12):
        (folder := tmp_path / "photos" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        PHOTOS[row % 2].crop((9 * row, row, 500 + 9 * row, 375 + row)).save(folder / f"{row}.jpg")


class Rates(runner.Hook):
    def on_train_start(self, trainer):
        rates.update(rates_of(trainer.model, trainer.optimizer.param_groups, "lr"))


def rates_of(model, groups, key):
    names = {weight: name for name, weight in model.named_parameters()}
    return {names[weight]: group[key] for group in groups for weight in group["params"]}


def command(*words):
    subprocess.run([sys.executable, "-m", "runner", *words], check=True)


def test_the_recipe_resumes_predicts_and_exports_without_the_hub(monkeypatch):
    words = ["model=timm", f"model.name=timm/{NAME}", "data=images", "data.path=photos"]
    words += ["data.augment=[resized_crop,flip,trivial,erase]", "task.mixup=0.8", "task.cutmix=1"]
    words += ["optimizer.layer_decay=0.75", "freeze=[conv1,bn1,layer*]", "unfreeze_at=1"]
    runner.train([*words, "trainer.epochs=2", "run.dir=whole"], quiet=True)
    runner.train([*words, "trainer.epochs=1", "run.dir=run"], quiet=True)
    command(
        "predict", "run", "photos/a/0.jpg", "-o", "labels.csv"
    )  # While the frozen weights are the hub's.
    command("resume", "run", "trainer.epochs=2")
    whole, resumed = (load_file(f"{run}/weights/last.safetensors") for run in ("whole", "run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", "empty")
    command("export", "run", "-o", "model.pt2", "--weights", "last")

    model = timm.create_model(NAME, num_classes=2).eval()
    model.load_state_dict(resumed)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = theirs(Image.open("photos/a/0.jpg"))[None]
    ours = load_images("photos", pretrained=f"timm:{NAME}", split={"val": 0}).train[0][0][None]
    # timm crops at whole pixels, which is up to half a pixel off the centre.
    assert torch.nn.functional.avg_pool2d(ours - expected, 8).abs().mean() < 0.04
    torch.testing.assert_close(torch.export.load("model.pt2").module()(ours), model(ours))
    torch.testing.assert_close(
        model(ours).softmax(1), model(expected).softmax(1), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("name", ["resnet18", "test_vit", "test_convnext", "test_efficientnet"])
def test_rates_are_timms(name):
    words = ["model=timm", f"model.name={name}", "model.pretrained=false", "data=images"]
    words += ["data.path=photos", "data.size=32", "optimizer.lr=1e-3", "optimizer.layer_decay=0.7"]
    rates.clear()
    runner.train([*words, "trainer.steps=1", f"hooks.rates._target_={__name__}.Rates"], quiet=True)
    model = timm.create_model(name)
    scales = rates_of(model, param_groups_layer_decay(model, layer_decay=0.7), "lr_scale")
    assert rates == pytest.approx({name: 1e-3 * scale for name, scale in scales.items()})


@pytest.mark.parametrize("name", ["resnet18", "test_vit", "mixer_s32_224"])
def test_layers_found_in_any_model_are_timms(name):
    model, task = timm.create_model(name), runner.tasks.Classification()
    batch = torch.zeros(1, *model.pretrained_cfg["input_size"]), torch.zeros(1, dtype=torch.int64)
    expected = timm.models.group_parameters(model, model.group_matcher(), reverse=True)
    assert layer_ids(model, task, batch) == expected


@pytest.mark.parametrize("name", TRIVIAL)
def test_trivial_operations_are_torchvisions(name):
    image, space = PHOTOS[0].resize((96, 64)), v1.TrivialAugmentWide()._augmentation_space(31)
    sizes, is_signed = space[name]
    for number in (0, 7, 19, 30):
        for sign in (1, -1) if is_signed else (1,):
            size = sign * float(sizes[number]) if sizes.ndim else 0.0
            expected = v1.autoaugment._apply_op(
                image, name, size, v1.InterpolationMode.NEAREST, None
            )
            same = np.array(trivial(image, name, sign * number / 30), int) - np.array(expected)
            assert (abs(same) <= 1).mean() > 0.97


def test_crops_are_drawn_and_resized_as_torchvisions():
    image, sizes = torch.zeros(3, 375, 500), np.tile((375, 500), (3000, 1))
    torch.manual_seed(0)
    theirs = [v1.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in sizes]
    ours = random_boxes(np.arange(3000, dtype=np.uint64), "crop", sizes, (0.08, 1), 4 / 3)
    ours[:, 2:] -= ours[:, :2]
    assert ks_2samp(ours, theirs).pvalue.min() > 0.01
    data = load_images("photos", size=200, augment="resized_crop").train
    photo = torch.from_numpy(data.photos[0].copy()).permute(2, 0, 1)
    expected = v2.functional.resized_crop(photo, 5, 9, 300, 250, [200, 200]).permute(1, 2, 0)
    assert np.array_equal(data._resized(data.photos[0], [5, 9, 305, 259], data.mode), expected)


SCALED = {"size": [64, 64], "mean": MEAN, "std": STD}
TO_FLOATS = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
V2_FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROPPED, STRETCHED = SCALED | {"resize": "crop"}, SCALED | {"resize": "stretch"}
JITTER = v1.ColorJitter(0.4, 0.4, 0.4, 0.1)
PADDED = [alb.LongestMaxSize(64), alb.PadIfNeeded(64, 64)]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (v1.Compose([v1.RandomResizedCrop(64), JITTER, *TO_FLOATS, v1.RandomErasing()]), CROPPED),
        (v1.Compose([v1.Resize((64, 64)), v1.RandomRotation(30), *TO_FLOATS]), STRETCHED),
        (
            v1.Compose([v1.Resize(73), v1.RandomCrop(64), v1.RandAugment(), *TO_FLOATS]),
            {"crop_fraction": 0.875},
        ),
        (v2.Compose([v2.RandomResizedCrop(64), v2.TrivialAugmentWide(), *V2_FLOATS]), CROPPED),
        (
            v2.Compose([v2.RandomResizedCrop(64), v2.AutoAugment(), v2.ToImage()]),
            {"size": [64] * 2},
        ),
        (v2.Compose([v2.RandomHorizontalFlip(), JITTER]), {"size": [128, 128]}),
        (timm.data.create_transform(64, is_training=True), CROPPED),
        (timm.data.create_transform(64, is_training=True, auto_augment="rand-m9"), CROPPED),
        (alb.Compose([alb.RandomResizedCrop((64, 64)), alb.Normalize(), ToTensorV2()]), CROPPED),
        (alb.Compose([alb.Resize(64, 64), alb.D4(), alb.GaussNoise(), alb.Normalize()]), STRETCHED),
        (alb.Compose([*PADDED, alb.RandomBrightnessContrast(p=1)]), {"resize": "pad"}),
        (alb.Compose([alb.Affine(rotate=(-45, 45)), alb.HueSaturationValue()]), {"resize": "crop"}),
    ],
)
def test_validation_follows_a_transform(transform, expected):
    splits = load_images("photos", transform=transform)
    described = splits.preprocessing.describe()
    assert {key: described[key] for key in expected} == expected
    rows, noise = torch.zeros(8, dtype=torch.int64), torch.rand(8, splits.train.augment.draws)
    first, again = (splits.train.take(rows, noise)[0] for _ in range(2))
    assert torch.equal(first, again) and len(first.unique(dim=0)) > 1


def test_training_gets_the_transforms_own_values():
    transform = v1.Compose([v1.Resize(256), v1.CenterCrop(224), *TO_FLOATS])
    data = load_images("photos", transform=transform, split={"val": 0}).train
    found = data.take(torch.tensor([0]), torch.rand(1, data.augment.draws))[0][0]
    torch.testing.assert_close(found, transform(Image.open("photos/a/0.jpg")))


@pytest.mark.parametrize("transform", [v1.Grayscale(3), v1.RandomCrop(64), alb.InvertImg(p=1)])
def test_a_mismatch_stops(transform):
    with pytest.raises((CheckError, runner.errors.ConfigError), match="data.transform"):
        load_images("photos", transform=transform)


@pytest.mark.parametrize("transform", [v2.RandomResizedCrop(32), alb.RandomResizedCrop((32, 32))])
def test_masks_move_with_their_images(transform):
    mask = np.zeros((64, 64), np.int16)
    mask[10:40, 20:50] = 7
    own = OwnTransform(transform, has_masks=True)
    own.settle(ImageFormat(32, 32, 3), 64, False, {}, None, None)
    image = (30 * mask[..., None].repeat(3, 2)).astype(np.uint8)
    images, masks = own.apply([image] * 20, [mask] * 20, range(20))
    assert ((np.array(images)[..., 0] > 105) * 7 == np.array(masks)).mean() > 0.95
