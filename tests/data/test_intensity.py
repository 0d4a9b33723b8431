from pathlib import Path

import numpy as np
import pytest

from convformer.data.intensity import fit_normalization
from convformer.data.preprocess import Preprocessing
from convformer.data.scan import Scan


def test_each_channel_has_its_own_normalization():
    random = np.random.default_rng(0)
    masked_mr = np.where(random.random((2, 64, 64)) < 0.7, 0, random.normal(900, 50, (2, 64, 64)))
    uptake = random.uniform(0, 20, masked_mr.shape)
    normalization = [fit_normalization(setting, []) for setting in ("zscore", [5, 10])]
    preprocessing = Preprocessing(64, channels=2, normalization=normalization)
    image = preprocessing.resample(Scan(Path("a"), np.stack([masked_mr, uptake], -1), (5, 1, 1)))
    tissue = image[..., 0][masked_mr > 0]
    assert (tissue.mean(), tissue.std()) == pytest.approx((0.5, 1 / 8), abs=1e-3)
    assert np.allclose(image[..., 1], np.minimum(uptake / 10, 1))
