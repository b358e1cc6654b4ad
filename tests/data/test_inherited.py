"""Under init_from, a sample is encoded as the old run would have encoded it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner.data import inherited
from runner.data.arrays import load_arrays
from runner.data.bundled import diabetes
from runner.data.preprocessing import store_preprocessing

pytestmark = pytest.mark.usefixtures("project")
WHOLE = {"val": 0}


def after(old):
    stored = store_preprocessing(old.preprocessing)
    return inherited.offering(inherited.Encoding(stored, old.classes))


@pytest.mark.parametrize("scale", [True, False])
def test_arrays_keep_their_scaling_and_labels(scale):
    np.savez("old.npz", x=[10.0, 30.0], y=["no", "yes"])
    np.savez("new.npz", x=[40.0, 60.0], y=["maybe", "no"])
    with after(load_arrays("old.npz", scale=scale, split=WHOLE)):
        new = load_arrays("new.npz", split=WHOLE)
    x, y = new.train.take(torch.arange(2))
    assert x.flatten().tolist() == ([2, 4] if scale else [40, 60])
    assert (new.classes, y.tolist()) == (["no", "yes", "maybe"], [2, 0])


def test_bundled_data_keeps_its_scaling():
    with after(old := diabetes()):
        assert diabetes({"seed": 1}).preprocessing.mean == old.preprocessing.mean


@pytest.mark.needs("vision")
def test_images_keep_their_size_statistics_and_classes():
    from runner.domains.vision.images import load_images

    shades = {"old/cat": 10, "old/dog": 30, "new/ant": 40, "new/dog": 60}
    for folder, shade in shades.items():
        Path(folder).mkdir(parents=True)
        Image.new("L", (4, 4) if "old" in folder else (9, 7), shade).save(f"{folder}/1.png")
    with after(load_images("old", split=WHOLE)):
        new = load_images("new", split=WHOLE)
    x, y = new.train.take(torch.arange(2))
    assert (new.classes, y.tolist(), x.shape) == (["cat", "dog", "ant"], [1, 2], (2, 1, 4, 4))
    assert x[:, 0, 0, 0].tolist() == pytest.approx([4, 2])


@pytest.mark.needs("language")
def test_text_keeps_the_ids_of_its_characters():
    from runner.domains.language.text import load_text

    Path("old.txt").write_text("bcdbcd")
    Path("new.txt").write_text("dacd")
    with after(load_text("old.txt", context=3, split=WHOLE)):
        new = load_text("new.txt", context=3, split=WHOLE)
    assert (new.classes, new.train[0][0].tolist()) == ([*"bcda"], [2, 3, 1])
