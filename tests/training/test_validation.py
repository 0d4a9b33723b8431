import json

import numpy as np
import pytest
import torch
from helpers import DEVICES, create_overrides, prepare_test_dataset, read_cached_case, save_nifti
from torch import nn

from convformer.evaluation import metrics
from convformer.training.losses import DiceCrossEntropyLoss
from convformer.training.validation import LogitPredictor, validate_model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_validation_matches_medpy_and_loss_of_whole_split(phantom, tmp_path, batch_size, device):
    dataset = prepare_test_dataset(*create_overrides("phantom", phantom, tmp_path))
    # It labels each pixel with the nearest of four intensities.
    centers, model = torch.tensor([0.1, 0.7, 0.3, 0.9]), nn.Conv2d(1, 4, 1)
    model.load_state_dict({"weight": 2 * centers.view(4, 1, 1, 1), "bias": -centers.square()})
    predictor = LogitPredictor(model.to(device), 64, "float32", graph=device == "cuda")
    predictor.batch_size = batch_size
    scores = []
    for case in dataset.get_split_cases("validation"):
        images, ground_truth = read_cached_case(dataset.cache, case.name)
        prediction = np.abs(images - centers.numpy()).argmin(-1)
        scores.append(
            [metrics.compute_overlap(prediction == k, ground_truth == k).dice for k in (1, 2, 3)]
        )
    expected = dict(zip(["RV", "MYO", "LV"], np.mean(scores, 0), strict=True))
    assert max(expected.values()) > 0.1
    loss = DiceCrossEntropyLoss()
    result = validate_model(predictor, dataset, loss, loss_batch_size=3)
    assert result.class_dice == pytest.approx(expected, abs=5e-3)

    arrays = [
        read_cached_case(dataset.cache, case.name) for case in dataset.get_split_cases("validation")
    ]
    images, masks = (torch.from_numpy(np.concatenate(x)) for x in zip(*arrays, strict=True))
    groups = zip(model.cpu()(images.permute(0, 3, 1, 2)).split(3), masks.split(3), strict=True)
    loss_sum = sum(len(mask) * loss(logits, mask).item() for logits, mask in groups)
    assert result.loss == pytest.approx(loss_sum / len(masks), rel=1e-3)


@pytest.mark.parametrize("patches", [False, True])
def test_validation_dice_excludes_ignored_pixels(tmp_path, patches):
    root, mask = tmp_path / "data", np.zeros((64, 64, 2), np.uint8)
    mask[:16], mask[32:] = 1, 2
    for index in range(5):
        image = np.uint8(mask > 0) * (index + 1)
        save_nifti(root / "imagesTr" / f"case{index}_0000.nii", image, (1, 1, 5))
        save_nifti(root / "labelsTr" / f"case{index}.nii", mask, (1, 1, 5))
    (root / "dataset.json").write_text(json.dumps({"labels": {"liver": 1, "ignore": 2}}))
    overrides = create_overrides("folder", root, tmp_path / "out", f"dataset.patches={patches}")
    model = nn.Conv2d(1, 2, 1)  # it predicts the class in every bright pixel, ignored or not
    weight, bias = torch.tensor([0.0, 40]).view(2, 1, 1, 1), torch.tensor([20.0, 0])
    model.load_state_dict({"weight": weight, "bias": bias})
    predictor = LogitPredictor(model, 64, "float32", graph=False)
    result = validate_model(predictor, prepare_test_dataset(*overrides), DiceCrossEntropyLoss(), 4)
    assert result.class_dice == {"liver": 1}
    assert result.loss == pytest.approx(0, abs=1e-4)
