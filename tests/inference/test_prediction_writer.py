import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import load_nifti, save_nifti, save_raster
from PIL import ExifTags, Image

from convformer.data.inputs import Input
from convformer.data.names import get_stem
from convformer.data.scan import Source
from convformer.errors import InputError
from convformer.inference.prediction_writer import PredictionWriter
from convformer.inference.scan_prediction import ScanPrediction
from convformer.runtime.files import read_csv, read_json

RAMP = np.arange(200, dtype=np.uint8).reshape(10, 20)  # 200 - t pixels are at least t
ACDC_CLASSES = {1: "RV", 2: "MYO", 3: "LV"}


def predict_paths(directory, paths, thresholds=(150,), classes=None, **options):
    """Predict, for each pixel, the number of `thresholds` that it reaches as its class index."""

    def predict_scan(scan, keep_probabilities):
        indices = np.digitize(scan.pixels[..., 0], thresholds)
        probabilities = np.eye(len(thresholds) + 1, dtype=np.float32)[indices]
        return ScanPrediction(indices.astype(np.uint8), list(probabilities))

    options = {"save_probabilities": False} | options
    writer = PredictionWriter(directory, classes or {1: "lesion"}, **options)
    inputs = [Input(get_stem(path), (path,)) for path in paths]
    return writer.write_predictions(inputs, predict_scan)


def read_voxel_counts(directory):
    """The counts in `volumes.csv` by case, which must be those of the masks."""
    counts = {row["case"]: int(row["voxels"]) for row in read_csv(directory / "volumes.csv")}
    for name, count in counts.items():
        assert np.count_nonzero(Image.open(directory / f"{name}.png")) == count
    return counts


@pytest.fixture
def paths(tmp_path):
    return [save_raster(tmp_path / f"in/{name}.png", RAMP) for name in "abc"]


@pytest.fixture
def directory(tmp_path, paths):
    """The outputs for the inputs a and b."""
    assert predict_paths(tmp_path / "out", paths[:2]) == []
    return tmp_path / "out"


def test_repeated_call_replaces_only_its_own_outputs(directory, paths):
    assert predict_paths(directory, paths, save_probabilities=True) == []
    assert predict_paths(directory, paths[:1], [100]) == []
    assert read_voxel_counts(directory) == {"a": 100, "b": 50, "c": 50}
    assert sorted(path.stem for path in directory.glob("probabilities/*")) == ["b", "c"]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_corrected_mask_is_kept_and_loses_its_rows(directory, paths, is_legacy):
    if is_legacy:
        shutil.rmtree(directory / ".convformer")
    corrected_bytes = save_raster(directory / "a.png", np.uint8(RAMP < 7)).read_bytes()
    assert predict_paths(directory, paths[2:]) == []
    assert read_voxel_counts(directory) == {"b": 50, "c": 50}
    (message,) = predict_paths(directory, paths)
    assert "a.png" in message and "edited" in message
    assert (directory / "a.png").read_bytes() == corrected_bytes
    (directory / "a.png").unlink()
    assert predict_paths(directory, paths) == []
    assert read_voxel_counts(directory) == {"a": 50, "b": 50, "c": 50}


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize(
    ("original", "replacement"), [(b"\n", b",reader\n"), (b",", b";"), (b"lesion", b"l\xe9sion")]
)
def test_edited_volume_table_is_kept(directory, paths, is_legacy, original, replacement):
    if is_legacy:
        shutil.rmtree(directory / ".convformer")
    path = directory / "volumes.csv"
    edited_bytes = path.read_bytes().replace(original, replacement)
    path.write_bytes(edited_bytes)
    with pytest.raises(InputError, match=r"volumes\.csv .*edited"):
        predict_paths(directory, paths[2:])
    assert path.read_bytes() == edited_bytes
    path.rename(directory / "annotated.csv")
    assert predict_paths(directory, paths[2:]) == []
    assert list(read_voxel_counts(directory)) == (["c"] if is_legacy else ["a", "b", "c"])


def test_directory_is_consistent_after_kill_at_any_move(directory, paths, tmp_path, monkeypatch):
    move_file, snapshots = shutil.move, []

    def move_and_copy_directory(source, target):
        # A copy is what SIGKILL would leave, because no cleanup runs on it.
        for _ in range(2):
            snapshot = tmp_path / f"snapshot{len(snapshots)}"
            ignore = shutil.ignore_patterns("staging")
            snapshots.append(shutil.copytree(directory, snapshot, ignore=ignore))
            if source.exists():
                move_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move_and_copy_directory)
        predict_paths(directory, paths[:2], [100])
    assert len(snapshots) == 14
    for snapshot in snapshots:
        read_voxel_counts(snapshot)
        assert predict_paths(snapshot, paths[2:]) == []
        assert list(read_voxel_counts(snapshot)) == ["a", "b", "c"]
        assert predict_paths(snapshot, paths[:2], [190]) == []


def test_simultaneous_calls_keep_all_outputs(tmp_path):
    paths = [save_raster(tmp_path / name / "a.png", RAMP) for name in "xyz"]
    with ThreadPoolExecutor(3) as executor:
        results = executor.map(lambda path: predict_paths(tmp_path / "out", [path]), paths)
        assert list(results) == [[]] * 3
    assert len(read_voxel_counts(tmp_path / "out")) == 3
    assert len(set(read_json(tmp_path / "out/sources.json").values())) == 3


def test_several_paths_of_one_file_share_one_output(directory, paths, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "in")
    other_paths = [tmp_path / "link/a.png", tmp_path / "out/../in/a.png"]
    assert predict_paths(directory, other_paths, [100]) == []
    assert read_voxel_counts(directory) == {"a": 100, "b": 50}


def test_equal_stems_and_parent_names_are_numbered(tmp_path):
    paths = [save_raster(tmp_path / name / "t1/scan.png", RAMP) for name in "xyz"]
    assert predict_paths(tmp_path / "out", paths) == []
    assert list(read_voxel_counts(tmp_path / "out")) == ["t1_scan", "t1_scan_2", "t1_scan_3"]


def test_foreign_file_is_not_replaced(directory, paths):
    (directory / "c.png").write_text("user")
    with pytest.raises(InputError, match=r"c\.png would be overwritten"):
        predict_paths(directory, paths)
    assert (directory / "c.png").read_text() == "user"


def test_masks_written_before_failure_are_published(directory, paths, monkeypatch):
    save_masks = Source.save_masks

    def save_masks_and_fail(source, masks, directory, name, classes):
        if name == "a":
            save_masks(source, masks, directory, name, classes)
        raise InputError(f"no SEG for {name}")

    monkeypatch.setattr(Source, "save_masks", save_masks_and_fail)
    assert predict_paths(directory, paths[:2], [100]) == ["no SEG for a", "no SEG for b"]
    assert read_voxel_counts(directory) == {"a": 100, "b": 50}


def test_acdc_format_uses_phases_and_challenge_labels(tmp_path):
    voxels = np.stack([RAMP] * 2, -1)
    stems = ("patient101_frame04", "patient101_frame11", "patient101_4d", "patient102_frame09")
    paths = [save_nifti(tmp_path / stem[:10] / f"{stem}.nii.gz", voxels) for stem in stems]
    save_nifti(paths[1], voxels // 2)
    (tmp_path / "patient101/Info.cfg").write_text("ED: 11\nES: 4\n")
    options = {"classes": {1: "left ventricle", 2: "Myo", 7: "RV"}, "submission_format": "acdc"}
    (message,) = predict_paths(tmp_path / "out", paths, [50, 100, 150], **options)
    assert "patient102_frame09" in message  # a single frame, without Info.cfg
    for phase, image in (("ES", voxels), ("ED", voxels // 2)):
        expected = np.array([0, 3, 2, 1])[image // 50]
        assert np.array_equal(load_nifti(tmp_path / f"out/patient101_{phase}.nii.gz"), expected)


def test_isic_format_writes_255_on_stored_grid(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = save_raster(tmp_path / "ISIC_0000001.png", RAMP, exif=exif)
    assert predict_paths(tmp_path / "out", [path], submission_format="isic") == []
    assert predict_paths(tmp_path / "out", [path]) == []  # under another name
    mask = Image.open(tmp_path / "out/ISIC_0000001_segmentation.png")
    assert np.array_equal(mask, 255 * (RAMP >= 150))
    other_path = save_raster(tmp_path / "other/ISIC_0000001.png", RAMP)
    with pytest.raises(InputError, match="same submission name"):
        predict_paths(tmp_path / "out", [other_path], submission_format="isic")


@pytest.mark.parametrize(
    ("submission_format", "classes"),
    [
        ("isic", ACDC_CLASSES),
        ("acdc", {1: "lesion"}),
        ("acdc", {1: "liver", 2: "spleen", 3: "kidney"}),
        ("acdc", ACDC_CLASSES | {4: "scar"}),
    ],
)
def test_submission_format_rejects_other_classes(tmp_path, submission_format, classes):
    with pytest.raises(InputError, match=f"--format {submission_format} requires"):
        PredictionWriter(tmp_path, classes, False, submission_format)
