from pathlib import Path

import numpy as np
import pytest
from helpers import compute_dice, create_disk_mask, save_raster
from scipy.ndimage import center_of_mass

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.preprocess import (
    Preprocessing,
    compute_argmax,
    compute_class_indices,
    resize_labels,
    undo_crop,
)
from convformer.data.scan import Scan


@pytest.mark.parametrize("seed", range(8))
def test_preprocessing_round_trip_preserves_the_mask(seed):
    random = np.random.default_rng(seed)
    shape, spacing = random.integers(90, 200, 2), (8.0, *random.uniform(0.8, 1.9, 2))
    center = shape / 2 + random.uniform(-12, 12, 2)
    labels = create_disk_mask(shape, center, 22)[None].astype(np.uint8)
    scan = Scan(Path("a"), 900.0 * labels[..., None], spacing)
    preprocessing = Preprocessing(96, spacing_mm=1.5 if seed % 2 else None)
    image = preprocessing.resample(scan)
    resized_labels = resize_labels(labels, image.shape[1:3])
    assert center_of_mass(resized_labels) == pytest.approx(center_of_mass(image[..., 0]), abs=0.25)

    corner = preprocessing.find_covering_corner(resized_labels)
    foreground = preprocessing.crop(image, corner)
    probabilities = np.concatenate([1 - foreground, foreground], -1)
    uncropped = undo_crop(probabilities, corner, image.shape[1:3])
    restored = compute_class_indices(uncropped, tuple(shape))
    assert compute_dice(restored > 0, labels > 0) > 0.98
    assert center_of_mass(restored) == pytest.approx(center_of_mass(labels), abs=0.25)


def test_covering_crop_has_the_minimal_offset():
    labels = np.zeros((1, 100, 100), np.uint8)
    labels[0, 5:20, 80:95] = 1
    assert Preprocessing(40).find_covering_corner(labels) == (5, 55)


def test_ct_window_scales_and_requires_hounsfield_units():
    hounsfield_units = np.array([-1000, -20, 40, 100, 2000.0]).repeat(5).reshape(1, 5, 5, 1)
    preprocessing = Preprocessing(5, window=[40, 120])
    image = preprocessing.resample(Scan(Path("a"), hounsfield_units, (1, 1, 1)))
    assert image[0, :, 0, 0].tolist() == [0, 0, 0.5, 1, 1]
    with pytest.raises(InputError, match="not in Hounsfield units"):
        preprocessing.resample(Scan(Path("a"), hounsfield_units + 1024, (1, 1, 1)))


def test_grayscale_input_is_independent_of_bit_depth_and_rgb_encoding(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    encodings = [pixels, pixels.astype(np.uint16) * 16, np.dstack([pixels] * 3)]
    expected, *others = (
        Preprocessing(32).resample(open_file(save_raster(tmp_path / f"{index}.png", encoded)).scan)
        for index, encoded in enumerate(encodings)
    )
    assert all(np.allclose(expected, other, atol=1e-5) for other in others)


def test_argmax_matches_numpy_including_ties():
    scores = np.random.default_rng(0).integers(3, size=(5, 20, 30))
    assert np.array_equal(compute_argmax(scores), scores.argmax(0))
