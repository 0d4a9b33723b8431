import itertools

import numpy as np
import pytest
import torch
from torch import nn

from convformer.inference.slice_predictor import SlicePredictor
from convformer.inference.tiling import list_foreground_corners, list_tile_offsets, predict_tiled


def predict_whole(model, images):
    logits = model(torch.from_numpy(images).permute(0, 3, 1, 2))
    return logits.softmax(1).permute(0, 2, 3, 1).detach().numpy()


@pytest.mark.parametrize("shape", [(32, 32), (20, 25), (20, 75), (100, 67)])
@pytest.mark.parametrize(("kernel_size", "tolerance"), [(1, 1e-5), (3, 0.01)])
def test_tiled_prediction_agrees_with_the_whole_image(shape, kernel_size, tolerance):
    model = nn.Conv2d(2, 3, kernel_size, padding="same").eval()
    images = np.random.default_rng(0).random((3, *shape, 2), np.float32)
    predictor = SlicePredictor(model, 32, "float32", graph=False)
    predictor.batch_size = 5  # batches span slices
    actual = np.stack(list(predict_tiled(predictor, images, 32, tta=False)))
    assert np.abs(actual - predict_whole(model, images)).max() < tolerance


def test_tiles_cover_the_axis_and_overlap_by_a_quarter():
    for length in range(33, 300):
        offsets = list_tile_offsets(length, 32)
        assert (offsets[0], offsets[-1]) == (0, length - 32)
        assert np.diff(offsets).max() <= 24


def test_augmented_tiles_are_centred_on_the_foreground():
    mask = np.zeros((100, 20), bool)
    assert list_foreground_corners(mask, 32) == []
    mask[45:55, 5:15] = True
    assert list_foreground_corners(mask, 32) == [(34, -6)]


def test_augmented_tiles_cover_any_foreground_and_skip_the_rest():
    random = np.random.default_rng(0)
    for _ in range(200):
        mask = random.random(random.integers(5, 150, 2)) < 0.002
        remaining = mask.copy()
        for top, left in list_foreground_corners(mask, 32):
            tile = np.s_[max(top, 0) : top + 32, max(left, 0) : left + 32]
            assert mask[tile].any()
            remaining[tile] = False
        assert not remaining.any()


def test_augmentation_adds_one_tile_for_a_small_structure():
    model, batch_sizes = nn.Conv2d(1, 2, 1), []
    model.load_state_dict(
        {"weight": torch.tensor([0.0, 20]).view(2, 1, 1, 1), "bias": torch.tensor([10.0, 0])}
    )
    model.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    images = np.zeros((2, 56, 56, 1), np.float32)
    images[1, 22:34, 20:32] = 1
    predictor = SlicePredictor(model, 32, "float32", graph=False)
    actual = np.stack(list(predict_tiled(predictor, images, 32, tta=True)))
    assert np.array_equal(actual.argmax(-1), images[..., 0])
    assert actual.sum(-1) == pytest.approx(1)
    assert batch_sizes == [8, 1, 1, 1, 1]


def test_slices_are_read_only_as_they_are_needed():
    predictor = SlicePredictor(nn.Conv2d(1, 2, 1), 256, "float32", graph=False)
    endless_slices = itertools.repeat(np.zeros((512, 512, 1), np.float32))
    assert next(predict_tiled(predictor, endless_slices, 256, tta=False)).shape == (512, 512, 2)
