"""Train nnU-Net on a finished run's split for the run's training time, and score it like that run.

    python -m venv nnunet_env && nnunet_env/bin/pip install nnunetv2
    python scripts/compare_with_nnunet.py RUN nnunet_env/bin/python outputs/nnunet_work OUT

Use the same device and thread count as for the run. `train_nnunet.py` shortens the schedule.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import tifffile

from convformer.data.labels import convert_to_labels
from convformer.data.prepare import PreparedDataset
from convformer.runs.dataset import load_run_dataset
from convformer.runs.directory import Run

DATASET_NAME = "Dataset001_Run"
RASTER_SPACING = (999, 1, 1)  # nnU-Net's convention for 2D images


def write_volume(voxels: np.ndarray, spacing: tuple[float, ...], path: Path) -> None:
    """Write (slices, rows, columns) as NIfTI."""
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing[::-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def export_dataset(data: PreparedDataset, directory: Path) -> None:
    """Write the training and the test split in nnU-Net's layout, at their own resolution."""
    classes, preprocessing = data.cache.classes, data.cache.preprocessing
    for split_name, suffix in (("train", "Tr"), ("test", "Ts")):
        for index, case in enumerate(data.get_split_cases(split_name)):
            scan, name = case.open().scan, f"case{index:05}"
            spacing = scan.spacing_mm or RASTER_SPACING
            for channel in range(preprocessing.channels):
                path = directory / f"images{suffix}/{name}_{channel:04}.nii.gz"
                write_volume(scan.pixels[..., channel % scan.pixels.shape[3]], spacing, path)
            if split_name == "train":
                mask = case.load_ground_truth(scan, classes)
                write_volume(mask, spacing, directory / f"labelsTr/{name}.nii.gz")
    channel_names = data.channel_names or ["zscore"] * preprocessing.channels
    description = {
        "channel_names": dict(enumerate(channel_names)),
        "labels": {name: index for index, name in enumerate(["background", *classes.values()])},
        "numTraining": len(data.get_split_cases("train")),
        "file_ending": ".nii.gz",
    }
    (directory / "dataset.json").write_text(json.dumps(description), encoding="utf-8")


def import_masks(data: PreparedDataset, source_directory: Path, output_directory: Path) -> None:
    """Save nnU-Net's masks under their cases' names, on their scans' grids."""
    output_directory.mkdir(exist_ok=True)
    for index, case in enumerate(data.get_split_cases("test")):
        indices = sitk.GetArrayFromImage(
            sitk.ReadImage(source_directory / f"case{index:05}.nii.gz")
        )
        labels, source = convert_to_labels(indices, data.cache.classes), case.open()
        if source.scan.is_raster:
            tifffile.imwrite(
                output_directory / f"{case.name}.tif", labels, photometric="minisblack"
            )
        else:
            source.save_masks([labels], output_directory, case.name, data.cache.classes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for argument_name in ("run", "nnunet_python", "work_directory", "out"):
        parser.add_argument(argument_name, type=Path)
    arguments = parser.parse_args()
    run, work_directory = Run(arguments.run), arguments.work_directory.absolute()
    work_directory.mkdir(parents=True)
    dataset = load_run_dataset(run)
    export_dataset(dataset, work_directory / "raw" / DATASET_NAME)
    environment = os.environ | {
        f"nnUNet_{name}": str(work_directory / name) for name in ("raw", "preprocessed", "results")
    }
    script_arguments = [DATASET_NAME, str(run.require_record().train_seconds), work_directory]
    script_path = Path(__file__).with_name("train_nnunet.py")
    command = [arguments.nnunet_python, script_path, *script_arguments]
    subprocess.run(command, env=environment, check=True)
    import_masks(dataset, work_directory / "predictions", work_directory / "masks")
    options = ["--pred", work_directory / "masks", "--like", run.directory, "--out", arguments.out]
    command = [sys.executable, "-m", "convformer", "score", "--name", "nnU-Net", *options]
    subprocess.run(command, check=True)
