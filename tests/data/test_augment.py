import numpy as np
import pytest
from helpers import compose_config, create_disk_mask
from scipy.ndimage import center_of_mass

from convformer.data.augment import Augmentation
from convformer.data.labels import IGNORE_INDEX
from convformer.data.preprocess import resize_labels


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_augmentation_preserves_labels_and_alignment(channel_count):
    augment = Augmentation(**compose_config().augmentation.model_dump() | {"probability": 1})
    mask = create_disk_mask((64, 64), (30, 34), 9) * np.uint8(3)
    image, offsets = np.dstack([mask / np.float32(3)] * channel_count), []
    for index in range(300):
        augmented, labels = augment(image, mask, (0, 0, index))
        assert (augmented.shape, augmented.dtype) == (image.shape, np.float32)
        assert 0 <= augmented.min() <= augmented.max() <= 1
        resized_labels = resize_labels(labels[None], (23, 41))
        assert set(np.unique(labels)) == set(np.unique(resized_labels)) == {0, 3}
        offsets.append(np.subtract(center_of_mass(labels), center_of_mass(augmented[..., 0])))
    assert np.abs(np.mean(offsets, 0)).max() < 0.06


@pytest.mark.parametrize("settings", [{}, {"shift": 0.1, "flip": "both", "elastic": 0.05}])
def test_ignored_pixels_move_like_a_class(settings):
    defaults = compose_config().augmentation.model_dump()
    augment = Augmentation(**defaults | settings | {"probability": 1})
    mask = create_disk_mask(radius=15).astype(np.uint8) + create_disk_mask(radius=8)
    image, lookup = np.float32(mask[..., None] / 2), np.uint8([0, 1, IGNORE_INDEX])
    for seed in range(10):
        expected = lookup[augment(image, mask, [seed])[1]]
        assert np.array_equal(augment(image, lookup[mask], [seed])[1], expected)


def test_transforms_are_sampled_independently():
    augment = Augmentation(**compose_config().augmentation.model_dump())
    image, mask = np.random.default_rng(0).random((16, 16, 1), np.float32), np.zeros((16, 16), "u1")
    outputs = (augment(image, mask, (0, 0, index))[0] for index in range(800))
    unchanged_count = sum(np.array_equal(output, image) for output in outputs)
    assert unchanged_count == pytest.approx(800 / 16, abs=20)


def create_augmentation(**settings):
    """Only the transforms that `settings` turn on."""
    neutral = {"gamma": [1, 1], "zoom": [1, 1], "contrast": [1, 1], "rotation_degrees": 0}
    return Augmentation(probability=1, shift=0, **neutral, **settings)


@pytest.mark.parametrize(
    ("flip", "expected_axes"),
    [("horizontal", [(), (1,)]), ("vertical", [(), (0,)]), ("both", [(), (0,), (1,), (0, 1)])],
)
def test_flips_give_each_orientation_equally_often(flip, expected_axes):
    augment, mask = create_augmentation(flip=flip), np.arange(6, dtype=np.uint8).reshape(2, 3)
    counts = dict.fromkeys(expected_axes, 0)
    for index in range(200):
        image, labels = augment(mask[..., None] / np.float32(5), mask, (0, 0, index))
        assert image.flags.c_contiguous and labels.flags.c_contiguous
        assert np.allclose(5 * image[..., 0], labels, atol=1e-5)
        counts[next(x for x in counts if np.array_equal(np.flip(mask, x), labels))] += 1
    assert list(counts.values()) == pytest.approx([200 / len(counts)] * len(counts), abs=22)


@pytest.mark.parametrize("channel_count", [1, 3, 5])
def test_elastic_deformation_is_aligned_and_reproducible(channel_count):
    augment = create_augmentation(elastic=0.05)
    mask = create_disk_mask((48, 64), (24, 32), 12) * np.uint8(3)
    image = np.dstack([mask / np.float32(3)] * channel_count)
    results = [augment(image, mask, (0, 0, index)) for index in range(20)]
    for warped, labels in results:
        assert (warped.shape, warped.dtype) == (image.shape, np.float32)
        assert set(np.unique(labels)) == {0, 3}
        assert warped[labels == 0].max() < 0.55 and warped[labels == 3].min() > 0.45
    assert len({labels.tobytes() for _, labels in results}) == 20
    assert np.array_equal(augment(image, mask, (0, 0, 7))[0], results[7][0])


@pytest.mark.parametrize("size", [64, 256])
def test_elastic_displacement_is_a_fraction_of_the_size_and_does_not_fold(size):
    augment, mask = create_augmentation(elastic=0.04), np.zeros((size, size), np.uint8)
    coordinates = np.dstack(np.indices((size, size), np.float32)) / size
    warps = np.stack([augment(coordinates, mask, (0, 0, index))[0] for index in range(10)])
    assert 0.03 < np.abs(warps - coordinates).max() < 0.06
    assert np.diff(warps[..., 0], axis=1).min() > -1e-6
    assert np.diff(warps[..., 1], axis=2).min() > -1e-6
