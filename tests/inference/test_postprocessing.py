"""Removing minor connected components."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from convformer import load
from convformer.inference.model_bundle import InferenceOptions
from convformer.inference.postprocessing import find_connected_classes, keep_largest_components
from convformer.inference.predictor import Predictor


def test_only_connected_classes_lose_minor_components():
    mask = np.zeros((3, 20, 20), np.uint8)
    mask[0, 2:6, 2:6] = mask[1, 6:9, 6:9] = 1  # touching by a corner
    mask[2, 10:14, :4] = mask[2, 10:13, 10:13] = 2  # two lesions
    assert find_connected_classes([mask, 0 * mask]) == [1]

    predicted = mask.copy()
    predicted[2, 18, 18] = 1
    probabilities = np.eye(4, dtype=np.float32)[predicted]
    keep_largest_components(probabilities, [1, 3])
    assert np.array_equal(probabilities, np.eye(4)[mask])


def test_ensemble_removes_components_only_if_all_members_do(trained_run, phantom):
    (plain,) = load(trained_run.directory, device="cpu").members
    plain.model.classify.weight.data *= 1e3
    plain.model.classify.weight.data += 1e3 * torch.randn_like(plain.model.classify.weight)
    filtered, scan = (
        replace(plain, inference_options=InferenceOptions(one_piece=[1, 2, 3])),
        np.random.default_rng(0),
    )
    image = scan.random((5, 64, 64))

    def count_components(*members):
        mask = Predictor(members).predict(image, spacing_mm=(10, 4, 4))
        return max(ndimage.label(mask == label, np.ones((3, 3, 3)))[1] for label in (1, 2, 3))

    assert count_components(filtered) == 1
    assert count_components(filtered, plain) == count_components(plain) > 1
