"""`runner preview` on data that is not text."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow
IN_ORDER = ("loader.shuffle=false", "split.val=0", "loader.batch_size=2")

OWN = """
import torch

def rows():
    return [{"x": torch.tensor([n, 0.5]), "name": f"row {n}", "target": n % 2} for n in range(9)]

def data():
    return torch.utils.data.Subset(rows(), range(9))
"""


def test_any_data_shows_its_values(project):
    project.write("own.py", OWN)
    done = project.run("preview", "data._target_=own.data", *IN_ORDER, "--rows", "3", "--json")
    assert done.json["rows"][2] == {"x": "2, 0.5 (shape (2,))", "name": "row 2", "target": "0"}
    assert (len(done.json["rows"]), done.json["sheet"]) == (3, None)
    assert not Path("runs").exists()


@pytest.mark.needs("vision")
def test_images_are_drawn_as_augmented_and_replace_no_file(project):
    pictures = np.random.default_rng(0).integers(0, 256, (8, 128, 128, 3), np.uint8)
    for number, pixels in enumerate(pictures):
        Path(f"pics/c{number // 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pics/c{number // 4}/{number}.png")
    words = (
        "preview",
        "data=images",
        "data.path=pics",
        "data.size=128",
        "data.flip=true",
        *IN_ORDER,
    )
    Image.new("L", (2, 2)).save("preview.png")
    assert "would be lost" in project.run(*words, code=2).err
    assert Image.open("preview.png").size == (2, 2)
    done = project.run(*words, "--rows", "8", "-o", "sheet.png", "--json")
    assert [row["target"] for row in done.json["rows"]] == ["c0"] * 4 + ["c1"] * 4
    sheet, flipped = np.asarray(Image.open("sheet.png")), set()
    for number, pixels in enumerate(pictures):
        tile = sheet[number // 3 * 129 :, number % 3 * 129 :][:128, :128]
        flipped.add(is_flipped := not np.array_equal(tile, pixels))
        assert np.array_equal(tile[:, ::-1] if is_flipped else tile, pixels)
    assert flipped == {True, False}
