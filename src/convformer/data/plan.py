"""Derivation of the settings whose value is `auto` from the training split."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convformer.config.derived import restore_auto
from convformer.config.schema import RunConfig
from convformer.data.cache_entry import Entry

TARGET_THICKNESS_PX = 6  # of the thinnest class, on the model's grid
MIN_SPACING_RATIO = 0.8  # volumes may be upsampled this much, since the Hourglass has stride 2
MAX_AIR_HU = -900
MIN_BOTTLENECK_PX = 6
SIZE_MULTIPLE_PX = 16
TIMM_SIZE_MULTIPLE_PX = 32
MAX_PASS_COUNT = 500  # over the training pixels


class _Budget(NamedTuple):
    max_size: int
    widths: tuple[int, ...]  # of the deepest network
    step_count: int  # at `max_size`
    timm_encoder: str | None = None


# A pretrained encoder needs fewer steps. Its stride of 32 leaves room for three decoder levels.
_PRETRAINED_BUDGETS = {
    "paper": _Budget(256, (48, 96, 192), 15_000, "convnext_tiny.fb_in22k_ft_in1k"),
    "compact": _Budget(160, (32, 64, 96), 5000, "convnext_atto.d2_in1k"),
    "tiny": _Budget(64, (16, 24), 250),
}
_BUDGETS = {
    "paper": _Budget(256, (48, 96, 192, 256), 30_000),
    "compact": _Budget(144, (32, 64, 96), 12_000),
    "tiny": _Budget(64, (16, 24), 250),
}


class DataSummary(NamedTuple):
    """The training split, as the rules see it.

    Attributes:
        entries: The cache entry of each training case.
        channel_names: The modalities that the data set states, if any.
        channel_count: The model's input channels.
        colour: Whether the images are RGB.
    """

    entries: Sequence[Entry]
    channel_names: Sequence[str]
    channel_count: int
    colour: bool

    @property
    def has_spacing(self) -> bool:
        """Whether lengths are in mm. Otherwise they are in source pixels."""
        return all(entry.spacing_mm for entry in self.entries)

    def get_pixel_sizes(self) -> np.ndarray:
        """Each case's (row, column) spacing."""
        spacings = [entry.spacing_mm if self.has_spacing else (1, 1, 1) for entry in self.entries]
        return np.array(spacings, float)[:, 1:]

    def compute_extents(self) -> np.ndarray:
        """Each case's (height, width)."""
        return np.array([entry.shape[1:] for entry in self.entries]) * self.get_pixel_sizes()

    def compute_thickness(self, units: np.ndarray | float = 1) -> float:
        """The lower quartile over cases of the thinnest class's 2 · area / perimeter.

        Args:
            units: The length in which each case's thickness is measured.
        """
        areas = np.array([entry.voxel_counts for entry in self.entries], float)
        # Pixel edges overestimate the length of a curve of random direction by 4 / π.
        perimeters = np.array([entry.boundary_counts for entry in self.entries]) * math.pi / 4
        scales = self.get_pixel_sizes().mean(1) / units
        quartiles = [
            np.quantile((2 * area * scales / np.maximum(perimeter, 1))[area > 0], 0.25)
            for area, perimeter in zip(areas.T, perimeters.T, strict=True)
            if area.any()
        ]
        return float(min(quartiles))


def derive_plan(data: DataSummary, run_config: RunConfig) -> dict[str, Any]:
    """Return a value for each dotted key that is "auto". The rules follow the other settings.

    Args:
        data: The training split, which must have some foreground.
        run_config: The config, with placeholders for its derived settings.
    """
    plan: dict[str, Any] = {}
    config = restore_auto(run_config.to_dict())
    scale_name, trainer = run_config.scale.name, run_config.trainer

    def derive(dotted_key: str, value: Any) -> Any:
        """Return the setting's given value; or else `value`, which is added to the plan."""
        group, key = dotted_key.split(".")
        given = config[group].get(key)
        return plan.setdefault(dotted_key, value) if given == "auto" else given

    budget = _PRETRAINED_BUDGETS[scale_name]
    encoder = derive("backbone.timm_encoder", budget.timm_encoder if data.colour else None)
    derive("backbone.pretrained", encoder)
    budget = budget if encoder else _BUDGETS[scale_name]

    given_size = config["scale"]["image_size"]
    max_size = budget.max_size if given_size == "auto" else given_size
    extents = data.compute_extents()
    longer_sides = extents.max(1)
    # Photographs have no common scale, so they are resized whole if that keeps their classes.
    keeps_classes = data.compute_thickness(longer_sides) * max_size >= TARGET_THICKNESS_PX
    uses_patches = derive("dataset.patches", data.has_spacing or not keeps_classes)

    pixel_size = _select_pixel_size(data, float(np.median(longer_sides)) / max_size)
    spacing = derive(
        "dataset.spacing_mm", pixel_size if data.has_spacing and uses_patches else None
    )
    downsampling = derive("dataset.downsampling", pixel_size if uses_patches and not spacing else 1)
    source_pixel_size = float(np.median(data.get_pixel_sizes()))
    resampled_extents = extents / (spacing or downsampling * source_pixel_size)
    multiple = TIMM_SIZE_MULTIPLE_PX if encoder else SIZE_MULTIPLE_PX
    covering_size = multiple * max(2, math.ceil(resampled_extents.max() / multiple))
    size = derive("scale.image_size", min(max_size, covering_size))
    derive(
        "backbone.widths", list(budget.widths) if encoder else _select_widths(size, budget.widths)
    )

    methods = [_select_normalization(data, i) for i in range(data.channel_count)]
    normalization = derive(
        "dataset.normalization", None if data.colour or config["dataset"]["window"] else methods
    )
    # Hounsfield units are calibrated, and tissues differ by only a few of them.
    is_calibrated = config["dataset"]["window"] or "ct" in str(normalization)
    derive("augmentation.gamma", [0.9, 1.1] if is_calibrated else [0.67, 1.4])
    derive("augmentation.contrast", [0.9, 1.1] if is_calibrated else [0.75, 1.3])
    derive("augmentation.rotation_degrees", 180 if data.colour else 40)
    # With several classes, some may differ only by their side of the body.
    is_binary = len(data.entries[0].voxel_counts) == 1
    derive("augmentation.flip", "horizontal" if is_binary or data.colour else "none")

    patches_per_slice = np.maximum(1, resampled_extents.prod(1) / size**2 * uses_patches)
    patch_count = patches_per_slice @ [entry.shape[0] for entry in data.entries]
    step_count = min(
        budget.step_count * min(2, (budget.max_size / size) ** 2),
        MAX_PASS_COUNT * patch_count / trainer.batch_size,
    )
    slice_count = sum(entry.shape[0] for entry in data.entries)
    derive("trainer.epochs", math.ceil(step_count / trainer.count_epoch_steps(slice_count)))
    return plan


def _select_pixel_size(data: DataSummary, whole_image_pixel_size: float) -> float:
    """The coarsest pixel that resolves every class, unless a finer one still fits a whole slice."""
    source_size = float(np.median(data.get_pixel_sizes().min(1)))
    finest_size = source_size * (MIN_SPACING_RATIO if data.has_spacing else 1)
    resolving_size = data.compute_thickness() / TARGET_THICKNESS_PX
    return float(f"{max(finest_size, min(resolving_size, whole_image_pixel_size)):.3g}")


def _select_widths(size: int, widths: Sequence[int]) -> list[int]:
    """The most levels whose total stride divides `size` and leaves a large enough bottleneck."""
    strides = (2 ** (count + 1) for count in range(1, len(widths) + 1))
    level_count = sum(
        size % stride == 0 and size // stride >= MIN_BOTTLENECK_PX for stride in strides
    )
    return list(widths[: max(1, level_count)])


def _select_normalization(data: DataSummary, channel_index: int) -> str:
    is_stated = "ct" in select_stated_normalization(data.channel_names)[channel_index:][:1]
    minima = [entry.min_values[channel_index] for entry in data.entries]
    has_air = data.has_spacing and np.median(minima) < MAX_AIR_HU
    return "ct" if is_stated or has_air else "percentile"


def select_stated_normalization(channel_names: Sequence[str]) -> list[str]:
    """The method for each modality that a data set states."""
    return ["ct" if name.strip().casefold() == "ct" else "percentile" for name in channel_names]
