from pathlib import Path

import numpy as np

from convformer.data.digests import compute_image_digest
from convformer.data.scan import Scan


def compute_pixel_digest(pixels):
    return compute_image_digest(Scan(Path("image"), pixels))


def test_digest_depends_on_values_only(voxels):
    pixels = voxels[..., None]
    expected = compute_pixel_digest(pixels)
    assert compute_pixel_digest(np.asfortranarray(pixels, np.float64)) == expected
    assert compute_pixel_digest(pixels.repeat(3, 3)) == expected
    assert compute_pixel_digest(pixels + (pixels == 100)) != expected
    assert compute_pixel_digest(pixels.reshape(6, 5, 7, 1)) != expected


def test_constant_image_has_no_digest():
    assert compute_pixel_digest(np.broadcast_to([9, 0, 200], (2, 4, 4, 3))) == ""
