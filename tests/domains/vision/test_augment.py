import numpy as np
import pytest
import torch

from runner.domains.vision.transforms import CropAndFlip, crop_and_flip
from runner.errors import ConfigError


def test_a_batch_equals_padding_slicing_and_mirroring_each_image():
    rng = np.random.default_rng(0)
    images = rng.integers(1, 256, (200, 3, 6, 9), dtype=np.uint8)
    noise = rng.random((200, 3), dtype=np.float32)
    noise[0], noise[1] = 0, np.nextafter(np.float32(1), np.float32(0))
    batch = torch.tensor(images)
    result = CropAndFlip(2, True)(batch, torch.from_numpy(noise)).numpy()
    for image, (down, across, mirror), found in zip(images, noise.tolist(), result, strict=True):
        top, left = int(down * 5), int(across * 5)
        expected = np.pad(image, ((0, 0), (2, 2), (2, 2)))[:, top : top + 6, left : left + 9]
        assert np.array_equal(found, expected[..., ::-1] if mirror < 0.5 else expected)
    assert np.array_equal(batch, images)


def test_it_is_off_by_default():
    assert crop_and_flip(0, False, (8, 8)) is None


@pytest.mark.parametrize("crop", [-1, 8, 0.5, True])
def test_a_crop_is_a_small_number_of_pixels(crop):
    with pytest.raises(ConfigError, match="from 0 to 7"):
        crop_and_flip(crop, False, (8, 8))
