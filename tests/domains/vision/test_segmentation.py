"""data=segmentation: layouts, the forms of masks, and scores against scikit-learn's."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from sklearn.metrics import accuracy_score, jaccard_score

import runner
from runner.common import findings
from runner.domains.vision.images import load_images
from runner.domains.vision.segmentation.reader import load_segmentation
from runner.errors import UserError

pytestmark = pytest.mark.usefixtures("project")
VOID = -100
COLOURS = np.array([(0, 0, 0), (200, 30, 30), (30, 30, 200)], np.uint8)
TINY = ["data=segmentation", "data.path=d", "model.channels=[6,8]", "optimizer.lr=0.02"]


def scene(number, size=(24, 32)):
    """Class ids: two boxes on a background."""
    ids, (height, width) = np.zeros(size, np.uint8), size
    random = np.random.default_rng(number)
    for label in (1, 2):
        top, left = random.integers(height // 2), random.integers(width // 2)
        ids[top : top + height // (1 + label), left : left + width // (1 + label)] = label
    return ids


def save(path, picture, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.save(path, **options)


def photo(ids):
    return COLOURS[ids] + np.random.default_rng(0).integers(40, size=(*ids.shape, 3), dtype="u1")


def collection(mask=lambda ids: ids, names=("images/{}.png", "masks/{}.png"), count=5, first=0):
    for number in range(first, first + count):
        save("d/" + names[0].format(number), photo(scene(number)))
        save("d/" + names[1].format(number), mask(scene(number)))


def paletted(ids, colours=COLOURS):
    image = Image.fromarray(ids)
    image.putpalette(np.resize(colours, (256, 3)).tobytes())
    return image


def with_void(ids):
    ids = ids.copy()
    ids[:2] = 255
    return ids


def binary(ids):
    return (ids > 0) * np.uint8(255)


def read(**options):
    return load_segmentation("d", split={"val": 0}, **options)


def targets(data):
    return data.take(torch.arange(len(data)))[1].numpy()


@pytest.mark.parametrize(
    "names",
    [
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("image_{}.png", "mask_{}.png"),
        ("outer/xrays/a {}.png", "outer/Labels/A {}_L.tif"),
        ("case{}/image.png", "case{}/mask.png"),
        ("{}/images/0.png", "{}/masks/0.png"),
        ("leftImg8bit/ulm/u_{}_leftImg8bit.png", "gtFine/ulm/u_{}_gtFine_labelIds.png"),
    ],
)
def test_layouts(names):
    collection(names=names, count=12)
    splits = read()
    assert np.array_equal(targets(splits.train), [scene(n) for n in range(12)])
    assert splits.classes == ["0", "1", "2"]


@pytest.mark.parametrize(
    "names",
    [
        ("S/images/{}.png", "S/masks/{}.png"),
        ("img_dir/S/{}.png", "ann_dir/S/{}.png"),
        ("S/{}.png", "Sannot/{}.png"),
        ("S_images/{}.png", "masks_S/{}.png"),
    ],
)
def test_splits_with_the_same_names(names):
    for first, split in ((0, "train"), (3, "valid")):
        for number in range(3):
            image, mask = (f"d/{name.replace('S', split).format(number)}" for name in names)
            save(image, photo(scene(first + number)))
            save(mask, scene(first + number))
    save(f"d/{names[0].replace('S', 'test').format(0)}", photo(scene(9)))  # It has no masks.
    splits = load_segmentation("d")
    assert list(splits) == ["train", "val"]
    assert np.array_equal(targets(splits.val), [scene(n) for n in (3, 4, 5)])


def test_voc_lists_names_and_void(project):
    collection(
        lambda ids: paletted(with_void(ids)), ("JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    )
    save("d/JPEGImages/9.jpg", photo(scene(9)))
    save("d/SegmentationObject/1.png", scene(7))
    for name, text in {"train": "0\n1\n4\n", "val": "3\n2\n", "trainval": "0\n2\n"}.items():
        project.write(f"d/ImageSets/Segmentation/{name}.txt", text)
    project.write("d/ImageSets/Main/train.txt", "9\n")
    project.write("d/class_names.txt", "ground\nred\nblue\nunseen\n")
    splits = load_segmentation("d")
    assert splits.classes == ["ground", "red", "blue", "unseen"] and len(splits.train) == 3
    assert (targets(splits.val)[:, :2] == VOID).all()
    assert np.array_equal(targets(splits.val)[:, 2:], [scene(n)[2:] for n in (2, 3)])


def painted(ids):
    return np.dstack([np.zeros((*ids.shape, 3), np.uint8), binary(ids)])


@pytest.mark.parametrize(
    ("mask", "options", "ids"),
    [
        (binary, {}, [0, 1, 1]),
        (binary, {"classes": ["bird"]}, [0, 1, 1]),
        (lambda ids: ids > 0, {}, [0, 1, 1]),
        (lambda ids: ids * np.uint16(1000), {}, [0, 1, 2]),
        (lambda ids: ids + 1, {}, [0, 1, 2]),
        (lambda ids: ids + 1, {"void": 3}, [0, 1, VOID]),
        (lambda ids: np.uint8([0, 128, 255])[ids], {"void": []}, [0, 1, 2]),
        (lambda ids: np.uint8([0, 128, 255])[ids], {"classes": ["a", "b", "c"]}, [0, 1, 2]),
        (lambda ids: np.uint8([0, 1, 255])[ids], {}, [0, 1, VOID]),
        (lambda ids: ids, {"classes": {"c": 2, "b": 1, "a": 0}, "void": "b"}, [1, VOID, 0]),
        (paletted, {}, [0, 1, 2]),
        (lambda ids: COLOURS[ids], {}, [0, 2, 1]),
    ],
)
def test_forms_of_masks_are_read_and_written_back(mask, options, ids):
    collection(mask)
    splits = read(**options)
    found = targets(splits.train)
    assert np.array_equal(found, [np.array(ids)[scene(n)] for n in range(5)])
    written, given = (
        splits.preprocessing.encoding.image(found[0].clip(0)),
        Image.open("d/masks/0.png"),
    )
    assert written.mode == given.mode
    for mode in (None, "RGB"):
        assert (np.asarray(written.convert(mode)) == given.convert(mode))[found[0] != VOID].all()


@pytest.mark.parametrize(
    ("mask", "suffix", "least"),
    [
        (binary, "jpg", 0.999),
        (lambda ids: Image.fromarray(binary(ids)).filter(ImageFilter.SMOOTH), "png", 0.99),
        (lambda ids: np.dstack([binary(ids)] * 3), "png", 1),
        (painted, "png", 1),
    ],
)
def test_two_classes_in_other_forms(mask, suffix, least):
    collection(mask, ("images/{}.png", "masks/{}." + suffix))
    splits = read()
    assert splits.classes == ["background", "foreground"]
    assert np.mean(targets(splits.train) == [scene(n) > 0 for n in range(5)]) >= least


def test_palettes_that_differ_by_file_go_by_colour():
    collection(paletted)
    save("d/masks/1.png", paletted(2 - scene(1), COLOURS[::-1]))
    assert np.array_equal(targets(read().train)[1], np.array([0, 2, 1])[scene(1)])


@pytest.mark.parametrize("mask", [lambda ids: COLOURS[ids], paletted, lambda ids: ids])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_dict.csv", "name,r,g,b\r\nsky,0,0,0\r\nred car,200, 30, 30\r\nVoid,30,30,200\r\n"),
        ("classes.csv", "a,r,g,b,c\nsky,0.0,0,0,x\nred car,200,30,30,y\nvoid,30,30,200,z"),
        ("label_colors.txt", "0 0 0\tsky\n200 30 30\t\tred car\n\n30 30 200 Void"),
        ("labelmap.txt", "# label:rgb\nsky:0,0,0::\nred car:200,30,30::\nVoid:30,30,200::"),
        ("classes.csv", '\ufeffid;name;hex\n0;sky;#000000\n2;Void;#1E1EC8\n1;"red car";#c81e1e'),
    ],
)
def test_class_tables(project, mask, name, text):
    collection(mask)
    project.write(f"d/{name}", text)
    splits = read()
    assert splits.classes == ["sky", "red car"]
    assert np.array_equal(targets(splits.train)[0], np.array([0, 1, VOID])[scene(0)])


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def test_turned_images_and_smaller_masks():
    collection()
    save("d/images/0.png", np.rot90(photo(scene(0))), **turned(6))
    save("d/masks/1.png", scene(1)[::2, ::2])
    images, masks = read().train.fields
    assert np.array_equal(images[0].permute(1, 2, 0), photo(scene(0)))
    assert np.array_equal(masks[1], scene(1)[::2, ::2].repeat(2, 0).repeat(2, 1))


def numbered_objects(counts=(2, 7, 3, 4, 1)):
    for number, count in enumerate(counts):
        save(
            f"d/masks/{number}.png",
            (np.arange(32, dtype="u1") // 4 % (count + 1))[None].repeat(24, 0),
        )


def mixed_binary():
    collection(binary)
    save("d/masks/0.png", binary(scene(0)) // 255)


def blurred_colours():
    collection(lambda ids: Image.fromarray(COLOURS[ids]).filter(ImageFilter.SMOOTH))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("d/masks/3.png").unlink(), "without a mask: d/images/3.png"),
        (lambda: save("d/val/images/9.png", photo(scene(9))), "without a mask: d/val"),
        (lambda: save("d/labels/3.png", scene(3)), "3.png has several masks"),
        (lambda: save("d/images/3.jpg", photo(scene(3))), "would have the same mask"),
        (lambda: Path("d/masks/3.png").write_text("?"), "mask d/masks/3.png can't be read"),
        (
            lambda: save("d/masks/3.png", scene(3)[:, :24]),
            "d/images/3.png, which is 24x32, not 24x24",
        ),
        (lambda: save("d/images/3.png", photo(scene(3)), **turned(6)), "turned by its EXIF"),
        (lambda: save("d/images/3.png", photo(scene(3)), **turned(3)), "turned by its EXIF"),
        (lambda: collection(lambda ids: np.uint8([0, 128, 255])[ids]), "ambiguous_void"),
        (lambda: collection(lambda ids: np.uint8([255, 0, 1])[ids]), "looks like void"),
        (mixed_binary, "data.threshold=1"),
        (numbered_objects, "instance_masks"),
        (lambda: numbered_objects((3, 3, 7, 3, 3)), "instance_masks"),
        (lambda: (numbered_objects(), Path("d/codes.txt").write_text("a\nb")), "instance_masks"),
        (blurred_colours, "blurred edges"),
        (lambda: collection(np.zeros_like), "Two or more classes"),
        (lambda: Path("d/classes.txt").write_text("a,0\nb,1"), "values of no class.*: 2"),
        (lambda: Path("d/classes.csv").write_text("name,b,g,r\na,0,0,0\nb,1,2,3"), "RGB colour"),
        (lambda: Path("d/classes.txt").write_text("Name\na\nb"), "values of no class: 2"),
        (lambda: Path("d/train.txt").write_text("0\n1\n77"), "but absent: 77"),
    ],
)
def test_what_stops(damage, message):
    collection()
    damage()
    with pytest.raises(UserError, match=message):
        read()


@pytest.mark.parametrize(
    ("first", "suffix", "other"),
    [
        (binary, "jpg", lambda ids: ids.clip(0, 1)),
        (binary, "jpg", lambda ids: with_void(ids.clip(0, 1))),
        (lambda ids: with_void(ids.clip(0, 1)), "png", binary),
    ],
)
def test_other_masks_in_another_encoding_stop(first, suffix, other):
    collection(first, ("train/images/{}.png", "train/masks/{}." + suffix), 12)
    reader = load_segmentation("d/train").preprocessing
    assert len(reader.labelled(Path("d/train"))) == 12
    collection(other, ("val/images/{}.png", "val/masks/{}.png"), 2, first=12)
    for call in (lambda: reader.labelled(Path("d/val")), lambda: read()):
        with pytest.raises(findings.CheckError, match=r"val/masks/12.png mark.* 0 for background"):
            call()


def test_other_masks_with_another_table_stop(project):
    collection()
    reader = read(classes=["a", "b", "c"]).preprocessing
    for text in ("a\nb\nc\nd", "c,2\na,0", "x\ny\nz"):
        project.write("d/classes.txt", text)
        assert len(reader.labelled(Path("d"))) == 5
    for text in ("a\nc\nb", "a,0\nb,2\nc,1"):
        project.write("d/classes.txt", text)
        with pytest.raises(findings.CheckError, match="gives b another value"):
            reader.labelled(Path("d"))


def test_crops_of_wide_images_keep_the_shapes_that_validation_sees():
    y, x = np.mgrid[:40, :160].astype(np.uint8)
    for number in range(2):
        save(f"d/{number}.png", np.dstack([x, y, x * 0 + number]))
        save(f"d/{number}_mask.png", scene(number, (40, 160)))
    data = read(mean=0, std=1, augment={"resized_crop": 0.3}).train
    noise = torch.rand(50, data.augment.draws, generator=torch.Generator().manual_seed(0))
    images = data.take(torch.zeros(50).long(), noise)[0]
    across, down, _ = (images.amax((2, 3)) - images.amin((2, 3))).T
    assert (across / down).min() > 2.9 and (across / down).max() < 5.7 and across.min() < 0.4


def test_a_missing_table_of_classes():
    collection()
    with pytest.raises(UserError, match="there is no file names"):
        read(classes="names")


def test_instances_as_one_class():
    collection()
    numbered_objects()
    found = targets(read(threshold=1).train)[1]
    assert np.array_equal(found, np.asarray(Image.open("d/masks/1.png")) > 0)


def test_copies_in_a_held_out_folder_stop_a_run():
    for split in ("train", "val"):
        collection(names=(split + "/images/{}.png", split + "/masks/{}.png"))
    with pytest.raises(UserError, match="held_out_copies"):
        runner.train([*TINY, "data.size=16"], quiet=True)


def test_masks_are_no_class_of_images(project):
    for names in (("images/{}.png", "masks/{}.png"), ("xrays/{}.png", "gt/{}.png")):
        collection(names=[f"{names[1][0]}/{name}" for name in names])
        with pytest.raises(findings.CheckError, match="use data=segmentation"):
            load_images(f"d/{names[1][0]}")
    hint = project.run("train", "data=d/m", code=2).err
    assert "data=images data.path=d/m" in hint and "data=segmentation data.path=d/m" in hint
    collection(photo, ("faces/no_mask/{}.png", "faces/mask/{}.png"))
    assert load_images("d/faces").classes == ["mask", "no_mask"]


def flipped(image, mask):
    return np.flipud(image).copy(), np.flipud(mask).copy()


@pytest.mark.parametrize("options", [{"augment": ["resized_crop", "flip"]}, {"transform": flipped}])
def test_masks_move_with_their_images(options):
    collection()
    splits = read(mean=0, std=1, size=[18, 24], **options)
    noise = torch.rand(5, splits.train.augment.draws, generator=torch.Generator().manual_seed(0))
    images, masks = splits.train.take(torch.arange(5), noise)
    distances = images.movedim(1, -1)[..., None, :] * 255 - torch.tensor(COLOURS + 20.0)
    assert (distances.norm(dim=-1).argmin(-1) == masks).float().mean() > 0.95
    assert np.mean(masks.numpy() == targets(splits.train)) < 0.9


@pytest.mark.parametrize("transform", [None, flipped])
def test_large_images_keep_their_proportions(transform):
    for number in range(2):
        save(f"d/{number}.png", photo(scene(number, (150, 512))))
        save(f"d/{number}_mask.png", scene(number, (150, 512)))
    assert targets(read(transform=transform).train).shape == (2, 75, 256)


def mixed_sizes():
    for number in range(16):
        split, ids = ("train", "val")[number >= 11], scene(number, (30 + number, 61 - 2 * number))
        save(f"d/{split}/images/{number}.png", photo(ids))
        save(f"d/{split}/masks/{number}.png", paletted(with_void(ids)))


@pytest.mark.slow
def test_scores_are_those_of_the_predicted_files(project):
    mixed_sizes()
    project.write("d/classes.txt", "ground\nred\nblue")
    project.run("train", *TINY, "data.size=[15,19]", "trainer.epochs=12", "run.dir=run")
    project.run("predict", "run", "d/val/images", "-o", "out")
    names = [f"{number}.png" for number in range(11, 16)]
    true, predicted = (
        np.concatenate([np.ravel(Image.open(f"{folder}/{name}")) for name in names])
        for folder in ("d/val/masks", "out")
    )
    true, predicted = true[true != 255], predicted[true != 255]
    each = jaccard_score(true, predicted, average=None)
    assert 0.6 < each.mean() < 0.99
    expected = {"val/mean_iou": each.mean(), "val/accuracy": accuracy_score(true, predicted)}
    for words in ([], ["data.path=d/val", "loader.batch_size=2"]):
        metrics = project.run("eval", "run", *words, "--json").json["metrics"]
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    table = project.read_json("run/artefacts/val/iou.json")
    assert dict(table["rows"]) == pytest.approx(
        dict(zip(["ground", "red", "blue"], each, strict=True))
    )
    (row,) = runner.load("run").predict("d/val/images/12.png")
    assert np.array_equal(row["prediction"], Image.open("out/12.png"))

    worst = project.read_json("run/artefacts/val/worst.json")
    true, predicted = (
        np.asarray(Image.open(f"{f}/{Path(worst['rows'][0][0]).name}"))
        for f in ("d/val/masks", "out")
    )
    own = jaccard_score(true[true != 255], predicted[true != 255], average="macro")
    assert worst["rows"][0][3] == pytest.approx(own) == min(row[3] for row in worst["rows"])
    assert Image.open(io.BytesIO(base64.b64decode(worst["images"][0]))).size == (19, 30)
    for flags in ([], ["--rows"]):
        project.run("report", "run", "-o", "report.html", *flags)
        page = Path("report.html").read_text()
        assert (worst["images"][0] in page) == bool(flags) and ">ground<" in page


@pytest.mark.slow
def test_predict_replaces_only_its_own_output(project):
    collection(binary)
    project.run("train", *TINY, "trainer.epochs=1", "run.dir=run")
    before = {file: file.read_bytes() for file in Path("d").rglob("*.png")}
    for threshold, value in ((0.999999, 0), (0.000001, 255)):
        project.run("predict", "run", "d/images", "-o", "out", "--threshold", threshold)
        assert (np.asarray(Image.open("out/4.png")) == value).all()
    for source, folder in (("d/images", "d/images"), ("d/images", "d/masks"), ("out", "out")):
        assert "would be lost" in project.run("predict", "run", source, "-o", folder, code=2).err
    assert {file: file.read_bytes() for file in Path("d").rglob("*") if file.is_file()} == before
    save("d/images/4.jpg", photo(scene(4)))
    assert "would both give" in project.run("predict", "run", "d/images", "-o", "new", code=2).err
    assert not Path("new").exists()


@pytest.mark.slow
def test_resume_and_export(project):
    mixed_sizes()
    words = [
        *TINY,
        "data.size=16",
        "data.augment=[resized_crop,flip,trivial,erase]",
        "task.cutmix=1",
    ]
    project.run("train", *words, "trainer.steps=5", "run.dir=whole")
    project.run("train", *words, "trainer.steps=3", "run.dir=part")
    project.run("resume", "part", "trainer.steps=5")
    assert project.weights("part") == project.weights("whole")
    runner.train([*TINY, "init_from=whole", "trainer.steps=1", "run.dir=next"], quiet=True)
    old, new = (project.read_json(f"{run}/preprocessing.json") for run in ("whole", "next"))
    assert new == old
    about = project.run("export", "whole", "--predictions", "-o", "m.pt2", "--json").json
    assert about["outputs"][0]["shape"] == ["batch", 3, 16, 16]
    assert about["preprocessing"]["encoding"]["values"] == {"0": 0, "1": 1, "2": 2}


@pytest.mark.slow
def test_a_model_with_a_coarse_output_in_two_processes(project):
    mixed_sizes()
    project.write(
        "net.py", "import torch\ndef make(outputs): return torch.nn.Conv2d(3, outputs, 2, 2)"
    )
    words = [*TINY[:2], "model._target_=net.make", "data.size=16", "data.augment=flip"]
    words += ["trainer.epochs=2", "--json"]
    one, two = (
        project.run("train", *words, f"trainer.devices={n}", f"run.dir=r{n}").json for n in (1, 2)
    )
    worst = [project.read_json(f"r{n}/artefacts/val/worst.json") for n in (1, 2)]
    assert [row[0] for row in worst[0]["rows"]] == [row[0] for row in worst[1]["rows"]]
    assert len(worst[1]["images"]) == 5
    assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-4)


@pytest.mark.parametrize("size", [(1, 5), (7, 13), (33, 20)])
def test_unet_takes_any_size(size):
    from runner.domains.vision.models.unet import UNet

    assert UNet((3, *size), 4)(torch.rand(1, 3, *size)).shape == (1, 4, *size)
