"""Segmentation of whole scans with one trained model or an ensemble."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from convformer.data.formats.loading import open_channels
from convformer.data.formats.memory import open_in_memory
from convformer.data.inputs import Input, find_inputs
from convformer.data.labels import convert_to_labels
from convformer.data.preprocess import compute_class_indices, resize_slices, undo_crop
from convformer.data.scan import Scan, Source
from convformer.errors import DataErrors, InputError
from convformer.inference.crop_search import search_crop
from convformer.inference.model_bundle import ModelBundle
from convformer.inference.onnx_bundle import OnnxBundle, load_onnx_bundle
from convformer.inference.postprocessing import find_minor_voxels, keep_largest_components
from convformer.inference.prediction_writer import PredictionWriter
from convformer.inference.scan_prediction import ScanPrediction
from convformer.inference.tiling import predict_tiled
from convformer.runtime.devices import select_device

PathLike = str | os.PathLike[str]
_PATH_TYPES = (str, os.PathLike)


class Predictor:
    """Segments scans by averaging the class probabilities of one or more models.

    Prediction is in float32 on a CPU and float16 on a GPU, where a batch that overflows is
    repeated in float32. Later changes to the members' weights are not followed.

    Args:
        members: The models of the ensemble. Their preprocessing may differ.
        tta: Whether to use test-time augmentation; None uses each member's stored setting.

    Attributes:
        classes: Foreground class names by label.

    Raises:
        InputError: If `members` is empty, or their classes differ.
    """

    def __init__(
        self, members: Sequence[ModelBundle | OnnxBundle], tta: bool | None = None
    ) -> None:
        if not members:
            raise InputError("At least one run is required.")
        self.members, self.tta, self.classes = members, tta, members[0].classes
        for member in members:
            if member.classes != self.classes:
                raise InputError(
                    f"All runs of an ensemble must have the same classes, but one has "
                    f"{self.classes} and another has {member.classes}."
                )
        self._slice_predictors = [member.create_slice_predictor() for member in members]

    def predict_scan(self, scan: Scan, keep_probabilities: bool = False) -> ScanPrediction:
        """Average the members' class probabilities over one frame, and select each pixel's class.

        A class is reduced to its largest connected component if every member requests that.

        Args:
            scan: One frame, in the standard orientation.
            keep_probabilities: Whether to return the probabilities. Without them, a model that
                was trained on patches needs memory for only a few slices.

        Raises:
            InputError: If the scan's channels, spacing or intensities do not suit a member.
        """
        connected_classes = set.intersection(
            *(set(member.inference_options.one_piece) for member in self.members)
        )
        planes: Iterable[np.ndarray] = self._average_members(scan)
        is_streamed = any(member.preprocessing.patches for member in self.members)
        if connected_classes and not is_streamed:
            planes = np.stack(list(planes))
            keep_largest_components(planes, connected_classes)
        prediction = ScanPrediction(np.zeros(scan.shape, np.uint8), [])
        for output, plane in zip(prediction.mask, planes, strict=True):
            output[:] = compute_class_indices(plane[None], scan.shape[1:])[0]
            if keep_probabilities:
                prediction.probabilities.append(plane)
        if connected_classes and is_streamed:
            prediction.mask[find_minor_voxels(prediction.mask, connected_classes)] = 0
        return prediction

    def _average_members(self, scan: Scan) -> Iterator[np.ndarray]:
        """Yield each slice's (rows, columns, classes), on the finest of the members' grids."""
        shape = max(member.preprocessing.compute_resampled_shape(scan) for member in self.members)
        streams = (self._predict_member(index, scan) for index in range(len(self.members)))
        for planes in zip(*streams, strict=True):
            total, *others = (resize_slices(np.ascontiguousarray(x), shape)[0] for x in planes)
            yield sum(others, total) / len(planes) if others else total

    def _predict_member(self, index: int, scan: Scan) -> Iterator[np.ndarray]:
        """Yield each slice's (1, rows, columns, classes), on this member's resampled grid."""
        member, predictor = self.members[index], self._slice_predictors[index]
        preprocessing = member.preprocessing
        tta = member.inference_options.tta if self.tta is None else self.tta
        transform = preprocessing.find_transform(scan)
        if preprocessing.patches:
            images = (
                transform.apply_forward(x[None])[0] for x in preprocessing.resample_slices(scan)
            )
            for plane in predict_tiled(predictor, images, preprocessing.size, tta):
                yield transform.apply_inverse(plane[None])
            return
        image = transform.apply_forward(preprocessing.resample(scan))
        cropped, corner = search_crop(
            partial(predictor.predict_slices, tta=tta), image, preprocessing
        )
        for plane in cropped:
            yield transform.apply_inverse(undo_crop(plane[None], corner, image.shape[1:3]))

    def segment_scan(self, scan: Scan) -> np.ndarray:
        """Segment one frame on its own grid.

        Args:
            scan: One frame, in the standard orientation.

        Returns:
            Class indices as uint8, (slices, rows, columns): 0 for the background, then 1, 2, …
            in the order of `classes`.

        Raises:
            InputError: If the scan's channels, spacing or intensities do not suit a member.
        """
        return self.predict_scan(scan).mask

    def predict(self, scan: object, spacing_mm: Sequence[float] | None = None) -> np.ndarray:
        """Predict the labels of one scan.

        Args:
            scan: A file, the directory of one DICOM series, a list of a scan's channel files, a
                nibabel or SimpleITK image, or an array or tensor. The last two are (rows, columns)
                or (slices, rows, columns), followed by a channel axis if the model takes several
                channels.
            spacing_mm: For an array or a tensor, the spacing in mm along each spatial axis. It is
                required if the model was trained at a fixed spacing, and is ignored for files.

        Returns:
            The label of each pixel, with 0 for the background. For an array or a tensor the shape
            is its spatial shape. Otherwise the axis order is that of the format's library: nibabel
            for NIfTI, and SimpleITK for NRRD, MHA and DICOM.

        Raises:
            InputError: If the scan cannot be read or does not suit the model, or if the path does
                not hold exactly one scan.
        """
        source = self._open_scan(scan, spacing_mm)
        return source.restore_layout(
            [convert_to_labels(self.segment_scan(frame), self.classes) for frame in source.frames]
        )

    def predict_files(
        self,
        paths: Sequence[PathLike],
        out: PathLike,
        probabilities: bool = False,
        submission_format: str | None = None,
    ) -> list[str]:
        """Write masks, overlays and volumes for many scans, as `convformer predict` does.

        Args:
            paths: Files, and directories to search recursively.
            out: The output directory, which is created if necessary.
            probabilities: Whether to also save the class probabilities, as float16.
            submission_format: "acdc" or "isic", for that challenge's file names and values.

        Returns:
            An error message for each input that failed. The other inputs are still processed.

        Raises:
            InputError: If an output would overwrite an input, or a file of another origin.
        """
        input_paths, output_directory = [Path(path) for path in paths], Path(out)
        inputs, messages = self._find_inputs(input_paths, output_directory)
        writer = PredictionWriter(output_directory, self.classes, probabilities, submission_format)
        return messages + writer.write_predictions(inputs, self.predict_scan)

    def _open_scan(self, scan: object, spacing_mm: Sequence[float] | None) -> Source:
        if (
            isinstance(scan, list | tuple)
            and scan
            and all(isinstance(x, _PATH_TYPES) for x in scan)
        ):
            return open_channels([Path(path) for path in scan], self._max_files_per_scan)
        if not isinstance(scan, _PATH_TYPES):
            return open_in_memory(scan, self.members[0].preprocessing.channels, spacing_mm)
        inputs, error_messages = self._find_inputs([Path(scan)])
        if error_messages or len(inputs) != 1:
            raise DataErrors(error_messages or [f"{scan} holds several scans. Use predict_files."])
        return inputs[0].open()

    def _find_inputs(
        self, paths: Sequence[Path], output_directory: Path | None = None
    ) -> tuple[list[Input], list[str]]:
        channel_names = self.members[0].inference_options.channel_names
        return find_inputs(paths, self._max_files_per_scan, output_directory, channel_names)

    @property
    def _max_files_per_scan(self) -> int:
        """One file for each channel, except that the RGB channels share a file."""
        preprocessing = self.members[0].preprocessing
        return 1 if preprocessing.colour else preprocessing.channels


def load(*runs: PathLike, device: str = "auto", tta: bool | None = None) -> Predictor:
    """Load trained models for prediction.

    Args:
        *runs: Run directories, their `best.pt` files, or exported ONNX files, which run on the
            CPU. Several form an ensemble.
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" selects a GPU if one is usable.
        tta: Whether to use test-time augmentation; None follows each run's recipe.

    Returns:
        A `Predictor`, whose `predict` and `predict_files` segment scans.

    Raises:
        InputError: If no run is given, a checkpoint is missing or invalid, the runs' classes
            differ, or the device is unavailable.
    """
    members = [
        load_onnx_bundle(path)
        if path.suffix.lower() == ".onnx"
        else ModelBundle.load(path, select_device(device))
        for path in map(Path, runs)
    ]
    return Predictor(members, tta)
