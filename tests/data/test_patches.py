import numpy as np
import pytest
from helpers import read_cached_case, save_nifti

from convformer.data.cache import open_cache
from convformer.data.case import Case
from convformer.data.patches import PatchSampler
from convformer.data.preprocess import Preprocessing


@pytest.fixture
def cache(tmp_path):
    """Two cases of different sizes, whose images equal their masks. Label 2 is a single voxel."""
    cases = []
    for name, shape in (("large", (200, 150, 4)), ("small", (10, 12, 3))):
        mask = np.zeros(shape, np.uint8)
        mask[2:8, 3:9, :2] = 1
        mask[-1, -3, 2] = 2 * (name == "large")
        path = save_nifti(tmp_path / f"{name}.nii", mask, (1, 1, 5))
        cases.append(Case(name, name, (path,), (path,)))
    normalization = [{"method": "window", "limits": [0, 2]}]
    preprocessing = Preprocessing(16, normalization=normalization, patches=True)
    return open_cache(tmp_path / "cache", cases, preprocessing, {1: "block", 2: "dot"})


def test_cache_keeps_each_case_at_its_own_resolution(cache):
    assert read_cached_case(cache, "large")[0].shape == (4, 150, 200, 1)
    images, masks = read_cached_case(cache, "small")
    assert masks.shape == (3, 12, 10)
    assert np.array_equal(images[..., 0] * 2, masks)


def test_foreground_patches_are_drawn_for_each_class_equally_often(cache):
    sampler = PatchSampler(cache, ["large", "small"], foreground_fraction=1)
    patches = [sampler.draw_patch([seed], margin=3) for seed in range(300)]
    for image, mask in patches:
        assert mask.shape == (22, 22)
        assert np.array_equal(image[..., 0] * 2, mask)
    # Each class has half of the patches. The block is on 2 of its 4 or 3 slices, the dot on 1 of 4.
    fractions = [np.mean([label in mask[3:-3, 3:-3] for _, mask in patches]) for label in (1, 2)]
    assert fractions == pytest.approx([7 / 24, 1 / 8], abs=0.06)
    assert np.array_equal(sampler.draw_patch([7], margin=3)[1], patches[7][1])


def test_slices_just_past_a_structure_are_drawn_as_often_as_its_own(tmp_path):
    image, mask = np.tile(np.arange(1, 11, dtype=np.uint8), (8, 8, 1)), np.zeros((8, 8, 10), "u1")
    mask[3, 3, 4:6] = 1
    paths = [save_nifti(tmp_path / f"{i}.nii", x, (1, 1, 5)) for i, x in enumerate([image, mask])]
    normalization = [{"method": "window", "limits": [0, 10]}]
    preprocessing = Preprocessing(8, normalization=normalization, patches=True)
    cases = [Case("a", "a", (paths[0],), (paths[1],))]
    sampler = PatchSampler(open_cache(tmp_path / "cache", cases, preprocessing, {1: "a"}), "a", 1)
    indices = [round(10 * sampler.draw_patch([seed])[0].max()) - 1 for seed in range(600)]
    assert np.bincount(indices, minlength=10) == pytest.approx([0, 0, *[100] * 6, 0, 0], rel=0.25)


def test_patches_without_oversampling_rarely_hit_a_small_class(cache):
    sampler = PatchSampler(cache, ["large"], foreground_fraction=0)
    assert np.mean([sampler.draw_patch([seed])[1].any() for seed in range(300)]) < 0.03
