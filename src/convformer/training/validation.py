"""Validation Dice and loss on the model's grid, computed on the device."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from convformer.acceleration.plan import create_autocast
from convformer.data.case import Case
from convformer.data.labels import IGNORE_INDEX
from convformer.data.overlay import draw_overlay, make_image_grid
from convformer.data.patches import DEFAULT_FOREGROUND_FRACTION, PatchSampler
from convformer.data.prepare import PreparedDataset
from convformer.inference.slice_predictor import SlicePredictor
from convformer.runtime.devices import convert_to_batch
from convformer.training.losses import Loss, apply_loss

PATCH_COUNT = 256
MIN_CASE_PATCH_COUNT = 4
OVERLAY_CASE_COUNT = 4
OVERLAY_SIZE_PX = 128


class LogitPredictor(SlicePredictor):
    """A `SlicePredictor` whose outputs are float32 logits, which a loss needs."""

    @override
    def _compute_probabilities(self, precision: str, images: Tensor) -> Tensor:
        with create_autocast(precision, self.device):
            logits = self.model(convert_to_batch(images, self.device))
        return logits.float().permute(0, 2, 3, 1)


class ValidationResult(NamedTuple):
    """One pass over the validation split.

    Attributes:
        class_dice: Each class's mean Dice over the cases, in 0–1. A case in which both masks lack
            a class is left out of that mean, and a class that every case lacks is absent.
            Ignored pixels count in neither mask.
        loss: The mean loss; None if the split is empty.
    """

    class_dice: dict[str, float]
    loss: float | None


class _LossMeter:
    """The mean loss over groups of `batch_size` consecutive slices, weighted by their lengths.

    A batch Dice term would otherwise depend on the device's inference batch size.
    """

    def __init__(self, loss: Loss, batch_size: int) -> None:
        self._loss, self._batch_size, self._slice_count = loss, batch_size, 0
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._loss_sums: list[Tensor] = []

    def add_slices(self, logits: Tensor, masks: Tensor) -> None:
        self._slice_count += len(masks)
        for pair in zip(logits, masks, strict=True):
            if len(self._pending) == self._batch_size:
                self._score_pending()
            self._pending.append(pair)

    def compute_mean(self) -> float:
        self._score_pending()
        return torch.stack(self._loss_sums).sum().item() / self._slice_count

    def _score_pending(self) -> None:
        logits, masks = (torch.stack(x) for x in zip(*self._pending, strict=True))
        self._loss_sums.append(len(masks) * apply_loss(self._loss, logits, masks))
        self._pending = []


@torch.no_grad()
def validate_model(
    predictor: LogitPredictor, data: PreparedDataset, loss: Loss, loss_batch_size: int
) -> ValidationResult:
    """Score the validation split. Batches span cases, and the host waits only at the end."""
    if not (cases := data.get_split_cases("validation")):
        return ValidationResult({}, None)
    slice_counts, slices = _load_validation_slices(data, cases)
    batch_counts, loss_meter = [], _LossMeter(loss, loss_batch_size)
    class_count = len(data.cache.classes) + 1
    while batch := list(itertools.islice(slices, predictor.batch_size)):
        images, masks = (torch.from_numpy(np.stack(x)) for x in zip(*batch, strict=True))
        masks = masks.to(predictor.device, non_blocking=True)
        logits = predictor.predict_batch(images)
        loss_meter.add_slices(logits.permute(0, 3, 1, 2), masks)
        prediction, ground_truth = logits.max(-1).indices.flatten(1), masks.flatten(1)
        prediction *= ground_truth != IGNORE_INDEX
        counts = [
            _count_overlap(prediction == index, ground_truth == index)
            for index in range(1, class_count)
        ]
        batch_counts.append(torch.stack(counts, 1))
    by_case = torch.cat(batch_counts).cpu().split(slice_counts)
    overlaps, totals = torch.stack([counts.sum(0) for counts in by_case]).double().unbind(-1)
    means = (2 * overlaps / totals).nanmean(0).tolist()
    named = zip(data.cache.classes.values(), means, strict=True)
    return ValidationResult(
        class_dice={name: mean for name, mean in named if not math.isnan(mean)},
        loss=loss_meter.compute_mean(),
    )


def _load_validation_slices(
    data: PreparedDataset, cases: list[Case]
) -> tuple[list[int], Iterator[tuple[np.ndarray, np.ndarray]]]:
    """Return each case's sample count, and the images and masks, case by case.

    With `dataset.patches`, the samples are the same few patches in every epoch.
    """
    cache = data.cache
    if not cache.preprocessing.patches:
        arrays = (cache.read_slices(range(i, i + 1)) for i in data.list_slice_indices("validation"))
        slice_counts = [len(cache.entries[case.name].slice_indices) for case in cases]
        return slice_counts, ((images[0], masks[0]) for images, masks in arrays)
    count = max(MIN_CASE_PATCH_COUNT, PATCH_COUNT // len(cases))
    samplers = (PatchSampler(cache, [case.name], DEFAULT_FOREGROUND_FRACTION) for case in cases)
    patches = (sampler.draw_patch([index]) for sampler in samplers for index in range(count))
    return [count] * len(cases), patches


def draw_validation_overlays(predictor: SlicePredictor, data: PreparedDataset) -> np.ndarray:
    """An RGB grid with the ground truth and the prediction for one slice of a few cases."""
    overlays = []
    for image, mask in data.load_examples("validation", OVERLAY_CASE_COUNT):
        prediction = predictor.predict_slices(image[None])[0].argmax(-1)
        for labels in (mask, prediction.astype(np.uint8)):
            overlays.append(draw_overlay(image, labels, OVERLAY_SIZE_PX))
    return make_image_grid(overlays, 4)


def _count_overlap(prediction: torch.Tensor, ground_truth: torch.Tensor) -> torch.Tensor:
    """For each row of two boolean masks: their intersection, and the sum of their sizes."""
    overlap = (prediction & ground_truth).count_nonzero(1)
    return torch.stack([overlap, prediction.count_nonzero(1) + ground_truth.count_nonzero(1)], -1)
