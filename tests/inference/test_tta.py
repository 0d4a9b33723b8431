import numpy as np
import torch
from helpers import compute_dice, create_disk_mask

from convformer.inference.tta import predict_with_tta


def test_tta_inverts_each_transform():
    image = create_disk_mask((64, 64), (22, 40), 9)[None, ..., None].astype(np.float32)
    probabilities = predict_with_tta(lambda x: torch.cat([1 - x, x], -1), torch.from_numpy(image))
    assert compute_dice(probabilities.numpy().argmax(-1) > 0, image[..., 0] > 0) > 0.99
