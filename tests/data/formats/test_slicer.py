import numpy as np
import pytest
from helpers import save_nifti

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.labels import infer_classes
from convformer.data.masks import check_masks_agree, find_common_grid, inspect_mask, load_mask

SPACING = np.array([1.5, 1.5, 5])
CLASSES = {1: "liver", 2: "spleen"}
LABELS = np.zeros((12, 10, 6), np.uint8)  # (i, j, k)
LABELS[2:6, 3:8, 1:4], LABELS[7:10, 2:5, 2:5] = 1, 2
SWAPPED_LABELS = np.array([0, 2, 1], np.uint8)[LABELS]
EMPTY_VOXEL = np.zeros((1, 1, 1), np.uint8)


def save_segmentation(path, voxels, names, start=(0, 0, 0), axes=None):
    """Name the labels 1, 2, … of (i, j, k), or the layers of (layers, i, j, k)."""
    is_layered = voxels.ndim == 4
    steps = (np.eye(3) if axes is None else np.array(axes)) * SPACING
    directions = ["none"] * is_layered + [
        str(tuple(step)).replace(" ", "") for step in steps.tolist()
    ]
    header = f"""NRRD0004
type: uint8
encoding: raw
dimension: {voxels.ndim}
space: left-posterior-superior
sizes: {" ".join(map(str, voxels.shape))}
kinds: {"list " * is_layered}domain domain domain
space directions: {" ".join(directions)}
space origin: ({",".join(map(str, start * SPACING))})
Segmentation_SourceRepresentation:=Binary labelmap
"""
    for index, name in enumerate(names):
        layer_index, label = (index, 1) if is_layered else (0, index + 1)
        header += f"Segment{index}_Name:={name}\nSegment{index}_Layer:={layer_index}\n"
        header += f"Segment{index}_LabelValue:={label}\n"
    path = path.with_suffix(".seg.nrrd")
    path.write_bytes(f"{header}\n".encode() + voxels.astype(np.uint8).tobytes("F"))
    return path


@pytest.fixture
def image(tmp_path):
    return open_file(save_nifti(tmp_path / "image.nii", LABELS, SPACING)).scan


def test_segments_are_matched_by_name_across_files(tmp_path, image):
    paths = [
        save_segmentation(tmp_path / "a", LABELS, ["Leber", "Milz_groß"]),
        save_segmentation(tmp_path / "b", SWAPPED_LABELS, ["milz groß", "Leber", "unused"]),
        save_segmentation(
            tmp_path / "c", np.stack([LABELS == 2, LABELS == 1]), ["Milz_groß", "Leber"]
        ),
    ]
    classes = infer_classes(map(inspect_mask, paths))
    assert classes == {1: "Leber", 2: "Milz_groß"}
    for path in paths:
        assert np.array_equal(load_mask(path, image, classes), LABELS.T)


def test_consistent_segments_keep_their_labels(tmp_path, image):
    path = save_segmentation(tmp_path / "a", LABELS, ["spleen", "liver"])
    assert infer_classes([inspect_mask(path)]) == {1: "spleen", 2: "liver"}
    assert np.array_equal(load_mask(path, image, {1: "label 1", 2: "label 2"}), LABELS.T)
    assert np.array_equal(load_mask(path, image, CLASSES), SWAPPED_LABELS.T)


def test_unknown_segment_is_rejected(tmp_path, image):
    with pytest.raises(InputError, match="segment 'kidney'"):
        load_mask(save_segmentation(tmp_path / "a", LABELS, ["liver", "kidney"]), image, CLASSES)


@pytest.mark.parametrize(
    ("first_names", "second_names", "classes"),
    [(["Leber", "Milz"], ["Milz", "Leber"], CLASSES), (["liver"], ["kidney"], {1: "liver"})],
)
def test_label_with_two_segment_names_is_rejected(tmp_path, first_names, second_names, classes):
    labels = LABELS.clip(max=len(classes))
    first = save_segmentation(tmp_path / "a", labels, first_names)
    second = save_segmentation(tmp_path / "b", labels, second_names)
    check_masks_agree([first, first], classes)
    with pytest.raises(InputError, match=r"Label 1 is .*a\.seg\.nrrd, but .*b\.seg\.nrrd"):
        check_masks_agree([first, second], classes)


def test_any_crop_and_axis_order_is_restored(tmp_path, image):
    random = np.random.default_rng(0)
    for _ in range(30):
        start = random.integers(0, LABELS.shape)
        crop = tuple(map(slice, start, random.integers(start, LABELS.shape) + 1))
        expected = np.zeros_like(LABELS)
        expected[crop] = random.integers(1, 3, LABELS[crop].shape)
        order, is_flipped = random.permutation(3), random.random(3) < 0.5
        voxels = np.flip(expected[crop], tuple(np.flatnonzero(is_flipped))).transpose(order)
        first_voxel = start + is_flipped * (np.array(expected[crop].shape) - 1)
        axes = np.diag(1 - 2 * is_flipped)[order]
        path = save_segmentation(tmp_path / "a", voxels, CLASSES.values(), first_voxel, axes)
        assert np.array_equal(load_mask(path, image, CLASSES), expected.T)


def test_background_outside_the_image_is_cropped(tmp_path, image):
    path = save_segmentation(tmp_path / "a", np.pad(LABELS, 1), CLASSES.values(), (-1, -1, -1))
    assert np.array_equal(load_mask(path, image, CLASSES), LABELS.T)


def test_segmentation_without_voxels_is_empty(tmp_path, image):
    path = save_segmentation(tmp_path / "a", EMPTY_VOXEL, [], (0.3, 99, 0))
    assert np.array_equal(load_mask(path, image, CLASSES), 0 * LABELS.T)


@pytest.mark.parametrize(("start", "phrase"), [((0.5, 0, 0), "lattice"), ((4, 0, 0), "outside")])
def test_misplaced_segmentation_is_rejected(tmp_path, image, start, phrase):
    with pytest.raises(InputError, match=phrase):
        load_mask(
            save_segmentation(tmp_path / "a", LABELS[1:], CLASSES.values(), start), image, CLASSES
        )


def test_nested_segment_takes_precedence(tmp_path, image):
    layers = np.stack([LABELS == 2, LABELS > 0])
    path = save_segmentation(tmp_path / "a", layers, ["tumour", "liver"])
    assert np.array_equal(load_mask(path, image, {1: "liver", 2: "tumour"}), LABELS.T)


@pytest.mark.parametrize(("shift", "voxel_count"), [(0, 60), (1, 45)])
def test_overlapping_segments_are_named(tmp_path, shift, voxel_count):
    layers = np.stack([LABELS == 1, np.roll(LABELS == 1, shift, 0)])
    with pytest.raises(InputError, match=rf"'liver' and 'spleen' .* {voxel_count} voxels"):
        inspect_mask(save_segmentation(tmp_path / "a", layers, CLASSES.values()))


@pytest.mark.parametrize("is_prediction_cropped", [False, True])
def test_common_grid_keeps_voxels_outside_a_cropped_ground_truth(
    tmp_path, image, is_prediction_cropped
):
    true_path = save_segmentation(
        tmp_path / "a", LABELS[7:10, 2:5, 2:5], CLASSES.values(), (7, 2, 2)
    )
    cropped_path = save_segmentation(tmp_path / "b", LABELS[1:, :8], CLASSES.values(), (1, 0, 0))
    predicted_path = cropped_path if is_prediction_cropped else image.path
    grid = find_common_grid(open_file(true_path).scan, predicted_path)
    prediction, ground_truth = (
        load_mask(path, grid, CLASSES) for path in (predicted_path, true_path)
    )
    assert np.bincount(prediction.ravel())[1:].tolist() == [60, 27]
    assert np.array_equal(ground_truth, 2 * (prediction == 2))
