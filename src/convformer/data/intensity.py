"""The intensity range of each channel, which preprocessing maps to [0, 1]."""

from collections.abc import Sequence
from typing import Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from convformer.data.scan import Scan
from convformer.errors import InputError

CLIP_PERCENTILES = (0.5, 99.5)
ZSCORE_LIMIT = 4  # standard deviations on each side of the mean
QUANTILE_COUNT = 200  # each case contributes this many values to the data set's statistics
MAX_SAMPLE_COUNT = 2**22


class Normalization(TypedDict):
    """One channel's normalization, as plain data.

    Attributes:
        method: "percentile" and "zscore" take the range from each scan. "ct" and "window" have a
            fixed range, which for "ct" is in Hounsfield units.
        limits: The fixed range, [low, high].
    """

    method: Literal["percentile", "zscore", "ct", "window"]
    limits: NotRequired[list[float]]


def find_intensity_range(scan: Scan, pixels: np.ndarray, settings: Normalization) -> list[float]:
    """Return [low, high] for `pixels`, which are one channel of `scan`.

    Raises:
        InputError: If the method is "ct" and the channel is not in Hounsfield units.
    """
    if settings["method"] == "percentile":
        return _compute_percentile_range(pixels)
    if settings["method"] == "zscore":
        # The minimum is the background of skull-stripped or masked scans.
        values = pixels.ravel("K")[:: 1 + 2 * (pixels.size // MAX_SAMPLE_COUNT)].astype(float)
        values = values[values > values.min()] if np.ptp(values) else values
        margin = ZSCORE_LIMIT * (values.std() or 1)
        return [values.mean() - margin, values.mean() + margin]
    if settings["method"] == "ct" and pixels.min() >= 0 and pixels.max() >= 255:
        raise InputError(
            f"{scan.path} has values from {pixels.min():g} to {pixels.max():g}, so it is not in "
            "Hounsfield units, where air is -1000. Convert it, or train with dataset.window=null "
            "and dataset.normalization=percentile."
        )
    return settings["limits"]


def _compute_percentile_range(pixels: np.ndarray) -> list[float]:
    low, high = map(float, np.percentile(pixels.ravel("K"), CLIP_PERCENTILES))
    return [low, high] if low < high else [float(pixels.min()), float(pixels.max())]


def convert_window(window: Sequence[float]) -> list[float]:
    """Convert [level, width] to [low, high]."""
    level, width = window
    return [level - width / 2, level + width / 2]


def convert_to_setting(settings: Normalization) -> str | list[float]:
    """Return the entry of `dataset.normalization` that `fit_normalization` was given."""
    if settings["method"] != "window":
        return settings["method"]
    low, high = settings["limits"]
    return [(low + high) / 2, high - low]


def describe_normalization(settings: Normalization) -> str:
    """Describe one channel's normalization in words."""
    return {
        "percentile": "each scan's percentiles {:g} to {:g}".format(*CLIP_PERCENTILES),
        "zscore": f"each scan's z-scores within ±{ZSCORE_LIMIT}",
        "ct": "CT, {:g} to {:g} HU",
        "window": "the fixed range {:g} to {:g}",
    }[settings["method"]].format(*settings.get("limits", ()))


def find_white_level(pixels: np.ndarray) -> float:
    """Return the value of white in an image that is already scaled for display."""
    if pixels.dtype.kind == "u":
        return np.iinfo(pixels.dtype).max
    return next(limit for limit in (1, 255, 65535, np.inf) if limit >= pixels.max())


def compute_foreground_quantiles(scan: Scan, ground_truth: np.ndarray) -> list[list[float]]:
    """Return evenly spaced quantiles of each channel's labelled voxels; [] if there are none."""
    stride = 1 + np.count_nonzero(ground_truth) // MAX_SAMPLE_COUNT
    planes = zip(scan.pixels, ground_truth, strict=True)
    values = np.concatenate([plane[labels != 0][::stride].copy() for plane, labels in planes])
    if not len(values):
        return []
    fractions = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    return np.quantile(values, fractions, axis=0, method="nearest").T.tolist()


def fit_normalization(
    setting: str | Sequence[float], case_quantiles: Sequence[Sequence[float]]
) -> Normalization:
    """Return one channel's normalization.

    Args:
        setting: The channel's entry of `dataset.normalization`: a method, or [level, width].
        case_quantiles: The channel's `compute_foreground_quantiles` in each training case. For
            "ct", the range is their `CLIP_PERCENTILES`, as in nnU-Net.

    Raises:
        InputError: If the method is "ct" and there are no quantiles.
    """
    if not isinstance(setting, str):
        return {"method": "window", "limits": convert_window(setting)}
    if setting != "ct":
        return {"method": "zscore" if setting == "zscore" else "percentile"}
    if not case_quantiles:
        raise InputError(
            "CT normalisation needs volumes in Hounsfield units, not raster images. "
            "Set dataset.normalization=percentile."
        )
    low, high = _compute_percentile_range(np.array(case_quantiles))
    margin = 0 if low < high else 1  # a constant foreground must still differ from the rest
    return {"method": "ct", "limits": [low - margin, high + margin]}
