"""The output directory of `convformer predict`: masks, overlays, probabilities and volumes."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convformer.data.inputs import Input
from convformer.data.labels import Classes, convert_to_labels
from convformer.data.overlay import draw_scan_overlay, find_max_foreground_slice, save_png
from convformer.data.preprocess import resize_slices
from convformer.data.scan import Scan, Source
from convformer.errors import InputError, catch_input_error
from convformer.inference.output_names import reserve_output_names
from convformer.inference.scan_prediction import ScanPrediction
from convformer.inference.submission import convert_classes, convert_inputs
from convformer.inference.volume_table import VolumeTable, compute_volume_rows
from convformer.runtime.files import write_atomically
from convformer.runtime.manifest import (
    OVERLAY_NAME_FORMAT,
    PROBABILITIES_NAME_FORMAT,
    list_prediction_files,
)
from convformer.runtime.outputs import OutputDirectory, open_output_directory
from convformer.runtime.parallel import map_in_threads, track_progress

logger = logging.getLogger(__name__)
PredictScan = Callable[[Scan, bool], ScanPrediction]


@dataclass(frozen=True)
class _Prediction:
    name: str
    source: Source
    masks: list[np.ndarray]  # each frame's class indices, on the scan's grid
    probabilities: list[np.ndarray]  # on the resampled grid; empty unless they are to be saved


class PredictionWriter:
    """Writes predictions into a directory, which several calls and processes may share.

    Args:
        directory: The output directory.
        classes: Foreground class names by label.
        save_probabilities: Whether to write `probabilities/<name>.npz`.
        submission_format: "acdc" or "isic", for that challenge's file names and label values.

    Raises:
        InputError: If `classes` do not suit `submission_format`.
    """

    def __init__(
        self,
        directory: Path,
        classes: Classes,
        save_probabilities: bool,
        submission_format: str | None = None,
    ) -> None:
        self.directory, self.save_probabilities = directory, save_probabilities
        self.submission_format = submission_format
        self.classes = convert_classes(classes, submission_format) if submission_format else classes
        self._publication_lock = threading.Lock()

    def write_predictions(self, inputs: Sequence[Input], predict_scan: PredictScan) -> list[str]:
        """Predict each input and write its outputs. Reading and writing overlap with prediction.

        Args:
            inputs: The scans to predict.
            predict_scan: As `Predictor.predict_scan`. It is called in the calling thread.

        Returns:
            An error message for each input that failed, or whose earlier outputs were edited.

        Raises:
            InputError: If an output would overwrite an input or a file of another origin, or if
                `volumes.csv` or `sources.json` was edited. Nothing is predicted.
        """
        naming_errors: list[str] = []
        if self.submission_format:
            inputs, naming_errors = convert_inputs(inputs, self.submission_format)
        if not inputs:
            return naming_errors
        with open_output_directory(self.directory) as output:
            table = VolumeTable(output)
            inputs_by_name = reserve_output_names(output, inputs, not self.submission_format)
            # No row may describe a mask while it is being replaced.
            table.write_table(excluded_names=inputs_by_name)
            predictions = self._generate_predictions(output, inputs_by_name, predict_scan)

            def publish_result(result: _Prediction | InputError) -> str | None:
                if isinstance(result, InputError):
                    return str(result)  # the exception's traceback would keep the scan in memory
                error = catch_input_error(self._publish_prediction, output, table, result)
                return str(error) if error else None

            try:
                messages = list(filter(None, map_in_threads(publish_result, predictions)))
            finally:
                table_error = catch_input_error(table.write_table)
        success_count = len(inputs_by_name) - len(messages)
        logger.info("%d of %d scans done, in %s", success_count, len(inputs_by_name), output.path)
        return naming_errors + messages + ([str(table_error)] if table_error else [])

    def _generate_predictions(
        self,
        output: OutputDirectory,
        inputs_by_name: Mapping[str, Input],
        predict_scan: PredictScan,
    ) -> Iterator[_Prediction | InputError]:
        def open_input(name: str) -> Source:
            # A file without digests is checked when published, since it may equal its replacement.
            file_names = filter(output.manifest.get_digests, list_prediction_files(name))
            output.check_replaceable(file_names)
            return inputs_by_name[name].open()

        def predict_source(name: str, source: Source) -> _Prediction:
            prediction = _Prediction(name, source, [], [])
            for scan in source.frames:
                mask, probabilities = predict_scan(scan, self.save_probabilities)
                prediction.masks.append(mask)
                if self.save_probabilities:
                    prediction.probabilities.append(np.stack(probabilities))
            return prediction

        sources = map_in_threads(lambda name: catch_input_error(open_input, name), inputs_by_name)
        named_sources = zip(inputs_by_name, sources, strict=True)
        for name, source in track_progress(named_sources, "predicting", len(inputs_by_name)):
            if isinstance(source, InputError):
                yield source
            else:
                yield catch_input_error(predict_source, name, source)

    def _publish_prediction(
        self, output: OutputDirectory, table: VolumeTable, prediction: _Prediction
    ) -> None:
        """Write the files of one input, and replace its earlier files by them.

        Raises:
            InputError: If a file is not replaceable, or a mask format could not be written. In
                the second case, the masks in other formats are still published.
        """
        name, source, masks = prediction.name, prediction.source, prediction.masks
        directory = output.create_staging_directory()
        labels = [convert_to_labels(mask, self.classes) for mask in masks]
        error = catch_input_error(source.save_masks, labels, directory, name, self.classes)
        if any(directory.iterdir()):
            slice_index = find_max_foreground_slice(masks[0])
            overlay = draw_scan_overlay(source.frames[0], masks[0], slice_index)
            save_png(overlay, directory / OVERLAY_NAME_FORMAT.format(name))
            if prediction.probabilities:
                path = directory / PROBABILITIES_NAME_FORMAT.format(name)
                self._write_probabilities(prediction, path)
            rows = compute_volume_rows(name, source, masks, self.classes)
            with self._publication_lock:
                table.append_rows(name, rows, directory)
                output.publish_files(directory)
        if error:
            raise error

    def _write_probabilities(self, prediction: _Prediction, path: Path) -> None:
        slice_shape, frames = prediction.masks[0].shape[1:], prediction.probabilities
        class_maps = [
            prediction.source.restore_layout(
                [resize_slices(frame[..., class_index], slice_shape) for frame in frames]
            ).astype(np.float16)
            for class_index in range(len(self.classes) + 1)
        ]
        with write_atomically(path) as temporary_path:
            np.savez_compressed(temporary_path, probabilities=class_maps, labels=[0, *self.classes])
