"""Intracranial haemorrhage: CT volumes with masks, or the public CT-ICH set's JPEG slices."""

from pathlib import Path

import numpy as np
from typing_extensions import override

from convformer.data import names
from convformer.data.case import Case, Dataset, DiscoveryResult, pair_directories
from convformer.data.formats.loading import open_file
from convformer.data.formats.raster import RasterSource
from convformer.data.labels import Classes
from convformer.data.mask_values import MaskValues
from convformer.data.masks import load_mask
from convformer.data.preprocess import LUMA_WEIGHTS
from convformer.data.scan import Scan, Source, check_same_grid

_MASK_SUFFIX = "_hge_seg"


class SliceStackCase(Case):
    """A volume with one file per slice. `masks` exist only for slices with a haemorrhage."""

    @override
    def open(self) -> Source:
        slices = [open_file(path).scan for path in self.images]
        for scan in slices[1:]:
            check_same_grid(slices[0], scan)
        grayscale_slices = [
            scan.pixels
            if scan.pixels.shape[3] == 1
            else (scan.pixels @ LUMA_WEIGHTS[:, None]).round().astype("u1")
            for scan in slices
        ]
        return RasterSource(Scan(self.images[0].parent, np.concatenate(grayscale_slices)))

    @override
    def inspect_ground_truth(self) -> MaskValues:
        if not self.masks:
            return MaskValues(self.images[0].parent, is_raster=True)
        return super().inspect_ground_truth()

    @override
    def load_ground_truth(self, image: Scan, classes: Classes) -> np.ndarray:
        ground_truth = np.zeros(image.shape, np.uint8)
        slice_numbers = [_parse_slice_number(path) for path in self.images]
        for path in self.masks:
            index = slice_numbers.index(_parse_slice_number(path))
            image_slice = Scan(self.images[index], image.pixels[index : index + 1])
            ground_truth[index] = load_mask(path, image_slice, classes)[0]
        return ground_truth


class Ich(Dataset):
    """Head CT in one of three layouts: `Patients_CT/`, `ct_scans/` or `images/`."""

    stratified = True
    download_instructions = (
        "The paper's set is private. Put your CT volumes in images/ and their masks in masks/ "
        "there, or unpack CT-ICH from https://physionet.org/content/ct-ich/ there."
    )

    @override
    def find(self) -> DiscoveryResult:
        if patients_directory := names.find_subdirectory(self.root, "Patients_CT"):
            return _find_slice_stacks(patients_directory)
        images = names.find_subdirectory(self.root, "ct_scans", "images")
        masks = names.find_subdirectory(self.root, "masks", "labels")
        return pair_directories(images, masks) if images and masks else DiscoveryResult([], [])


def _parse_slice_number(path: Path) -> int | None:
    text = names.get_stem(path).lower().removesuffix(_MASK_SUFFIX)
    return int(text) if text.isdecimal() else None


def _find_slice_stacks(parent: Path) -> DiscoveryResult:
    result = DiscoveryResult([], [])
    for directory in sorted(parent.iterdir()):
        if not directory.is_dir() or names.is_hidden(directory.name):
            continue
        brain_directory = names.find_subdirectory(directory, "brain")
        files = names.find_scan_files(brain_directory) if brain_directory else []
        files = [path for path in files if _parse_slice_number(path) is not None]
        files.sort(key=lambda path: _parse_slice_number(path) or 0)
        masks = tuple(path for path in files if names.get_stem(path).lower().endswith(_MASK_SUFFIX))
        images = tuple(path for path in files if path not in masks)
        unmatched_masks = [
            path
            for path in masks
            if _parse_slice_number(path) not in map(_parse_slice_number, images)
        ]
        result.problems.extend(
            f"{path} has no slice. Download it again." for path in unmatched_masks
        )
        if not images:
            result.problems.append(f"{directory} has no slices in brain/. Download it again.")
        elif not unmatched_masks:
            result.cases.append(SliceStackCase(directory.name, directory.name, images, masks))
    return result
