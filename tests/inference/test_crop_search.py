import numpy as np
import pytest
from helpers import create_disk_mask

from convformer.data.preprocess import Preprocessing, undo_crop
from convformer.inference.crop_search import search_crop


def predict_from_intensity(images):
    """Use each pixel's intensity as its foreground probability."""
    return np.concatenate([1 - images, images], -1)


@pytest.mark.parametrize("center", [(100, 80), (70, 105), (14, 145), (185, 15)])
def test_crop_contains_whole_off_center_structure(center):
    image = create_disk_mask((200, 160), center, 12)[None, ..., None].astype(np.float32)
    probabilities, corner = search_crop(predict_from_intensity, image, Preprocessing(64))
    assert np.array_equal(undo_crop(probabilities, corner, (200, 160)).argmax(-1), image[..., 0])
