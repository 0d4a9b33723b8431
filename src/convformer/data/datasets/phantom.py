"""Synthetic short-axis cardiac MRI, written in ACDC's layout and read by the ACDC reader."""

import logging
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import cv2
import nibabel as nib
import numpy as np
from filelock import FileLock
from typing_extensions import override

from convformer.data.case import Dataset, DiscoveryResult
from convformer.data.datasets.acdc import Acdc
from convformer.data.splits import Split
from convformer.runtime.parallel import map_in_threads

log = logging.getLogger(__name__)


class Phantom(Acdc):
    """A synthetic data set, generated from `split_seed` if `root` does not exist.

    Args:
        patients: The number of patients to generate.
        **kwargs: The arguments of `Acdc`.
    """

    def __init__(self, patients: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patient_count = patients

    @override
    def find(self) -> DiscoveryResult:
        self.root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root.with_name(f".{self.root.name}.lock")):
            if not self.root.exists():
                log.info("Generating %d phantom patients in %s", self.patient_count, self.root)
                temporary_root = self.root.with_name(f".partial.{self.root.name}")
                shutil.rmtree(temporary_root, ignore_errors=True)
                write_phantom(temporary_root, self.patient_count, self.split_seed)
                temporary_root.rename(self.root)
        return super().find()

    @override
    def create_default_split(
        self, patients: Sequence[str], positive_patients: Collection[str]
    ) -> Split:
        return Dataset.create_default_split(self, patients, positive_patients)


def write_phantom(root: Path, patients: int, seed: int) -> None:
    """Generate ED and ES volumes with masks under `root/training`.

    Args:
        root: The output directory.
        patients: The number of patients.
        seed: With a patient's number, it determines that patient's files.
    """

    def write_patient(number: int) -> None:
        name = f"patient{number:03d}"
        directory = root / "training" / name
        directory.mkdir(parents=True)
        heart = _SyntheticHeart(np.random.default_rng([seed, number]))
        es_frame = int(heart.random.integers(8, 15))
        (directory / "Info.cfg").write_text(f"ED: 1\nES: {es_frame}\nGroup: {heart.group}\n")
        for frame, contraction in ((1, 1.0), (es_frame, heart.random.uniform(0.55, 0.9))):
            for suffix, voxels in zip(("", "_gt"), heart.render_frame(contraction), strict=True):
                # As in ACDC, the affine has unit spacing and pixdim has the true spacing.
                image = nib.Nifti1Image(voxels.T, np.diag([-1.0, -1.0, 1.0, 1.0]))
                image.header.set_zooms((heart.pixel_mm, heart.pixel_mm, heart.slice_mm))
                image.to_filename(directory / f"{name}_frame{frame:02d}{suffix}.nii.gz")

    root.mkdir(parents=True, exist_ok=True)
    list(map_in_threads(write_patient, range(1, patients + 1)))


class _SyntheticHeart:
    """One patient's anatomy and scanner settings. Lengths are in mm."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random, uniform = random, random.uniform
        self.pixel_mm, self.slice_mm = round(uniform(1.3, 1.9), 3), float(random.choice([8, 10]))
        self.slice_count = int(random.integers(7, 11))
        self.shape = tuple(int(uniform(270, 340) / self.pixel_mm) for _ in range(2))
        self.y, self.x = (
            (axis - axis.mean()) * self.pixel_mm for axis in np.indices(self.shape, np.float32)
        )
        self.centre, self.drift = uniform(-25, 25, 2), uniform(-6, 6, 2)
        self.angle, self.elongation = uniform(-0.7, 0.7), uniform(0.88, 1.12)
        self.cavity_radius, self.wall_thickness = uniform(21, 35), uniform(6, 12)
        self.rv_scale = uniform(0.85, 1.25)
        self.blood_intensity, self.muscle_intensity = uniform(0.65, 0.95), uniform(0.14, 0.3)
        self.noise_std, self.gain = uniform(0.015, 0.05), uniform(200, 2000)
        self.bias_field = np.exp(0.2 * self._sample_smooth_noise(3))
        self.body = self._render_body()

    @property
    def group(self) -> str:
        """The ACDC diagnosis that the anatomy resembles."""
        if self.cavity_radius > 31.5:
            return "DCM"
        if self.wall_thickness > 10:
            return "HCM"
        return "RV" if self.rv_scale > 1.05 else "NOR"

    def render_frame(self, contraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Return (slices, rows, columns) image and labels. `contraction` scales the cavity."""
        heights = np.linspace(0, 1.02, self.slice_count)
        images, labels = zip(
            *(self._render_slice(height, contraction) for height in heights), strict=True
        )
        return (np.stack(images) * self.gain).astype(np.int16), np.stack(labels)

    def _sample_smooth_noise(self, grid_size: int) -> np.ndarray:
        """Return Gaussian noise on a square grid of `grid_size`, upsampled to the image."""
        coarse = self.random.standard_normal((grid_size, grid_size), np.float32)
        return cv2.resize(coarse, self.shape[::-1], interpolation=cv2.INTER_CUBIC)

    def _render_body(self) -> np.ndarray:
        """Return a chest with fat, lungs, and vessels that are as bright as the ventricles."""
        uniform = self.random.uniform
        chest = np.hypot(self.x / uniform(125, 150), self.y / uniform(105, 130))
        body = np.where(chest < 0.9, 0.33 + 0.08 * self._sample_smooth_noise(14), 0.8 * (chest < 1))
        for side in (-1, 1):
            lung = np.hypot(
                (self.x - side * 80) / 38, (self.y + 20) / 62
            ) + 0.15 * self._sample_smooth_noise(6)
            body[lung < 1] = 0.05
        for x, y, radius in uniform((-90, -80, 4), (90, 80, 14), (5, 3)):
            body[np.hypot(self.x - x, self.y - y) < radius] = self.blood_intensity
        return body

    def _render_slice(self, height: float, contraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Return one slice's image and labels. `height` is 0 at the base and 1 at the apex."""
        dx, dy = self.centre + height * self.drift + self.random.normal(0, 1, 2)
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        u = (cos * (self.x - dx) + sin * (self.y - dy)) * self.elongation
        v = (cos * (self.y - dy) - sin * (self.x - dx)) / self.elongation
        radius = np.hypot(u, v) * (1 + 0.04 * self._sample_smooth_noise(10))
        taper = max(0.0, 1 - height**2.5) ** 0.5
        diastolic_radius = self.cavity_radius * taper
        inner_radius = diastolic_radius * contraction
        # The wall's cross-section is constant, so it thickens as the cavity contracts.
        wall_area = (diastolic_radius + self.wall_thickness) ** 2 - diastolic_radius**2
        outer_radius = (inner_radius**2 + wall_area) ** 0.5 if taper else 0.0

        labels, image = np.zeros(self.shape, np.uint8), self.body.copy()
        image[radius < outer_radius * 1.15] = 0.55  # epicardial fat
        if height < 0.8:
            rv_radius = outer_radius * self.rv_scale * (1 - 0.4 * height)
            rv_distance = np.hypot(
                (u + 0.8 * outer_radius) / (rv_radius * contraction**0.5), v / (1.1 * rv_radius)
            )
            image[rv_distance < 1.08] = self.muscle_intensity
            labels[rv_distance < 1] = 1
        labels[radius < outer_radius] = 2
        labels[radius < inner_radius] = 3
        image = np.choose(
            labels,
            [image, 0.92 * self.blood_intensity, self.muscle_intensity, self.blood_intensity],
        )
        for side in (-1, 1):  # papillary muscles, which count as cavity
            distance = np.hypot(u - 0.45 * inner_radius, v - side * 0.5 * inner_radius)
            image[distance < 0.17 * inner_radius] = self.muscle_intensity
        image = cv2.GaussianBlur(image * self.bias_field, (0, 0), 1.2 / self.pixel_mm)
        real, imaginary = self.random.normal(0, self.noise_std, (2, *self.shape))
        return np.hypot(image + real, imaginary), labels
