"""Recognition of an image by its content."""

import hashlib

import numpy as np

from convformer.data.scan import Scan


def compute_image_digest(scan: Scan) -> str:
    """A hash of the pixel values, independent of the file's name, format and data type.

    Equal channels count as one, so a grayscale image matches its RGB copy. The digest of a constant
    image is empty, because such an image identifies no patient.
    """
    pixels = scan.pixels
    if all((plane == pixels[0, 0, 0]).all() for plane in pixels):
        return ""
    if pixels.shape[3] > 1 and all((plane == plane[..., :1]).all() for plane in pixels):
        pixels = pixels[..., :1]
    digest = hashlib.sha256(repr(pixels.shape).encode())
    for plane in pixels:
        digest.update(np.ascontiguousarray(plane, np.float32).data)
    return digest.hexdigest()[:16]
