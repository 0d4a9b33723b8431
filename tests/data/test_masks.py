"""Palette, translucent and colour-coded masks, from their files to class indices."""

import cv2
import numpy as np
import pytest
from helpers import create_disk_mask, save_raster
from PIL import Image

from convformer import InputError
from convformer.data.formats.loading import open_file
from convformer.data.labels import infer_classes, parse_classes
from convformer.data.masks import check_masks_agree, inspect_mask, load_mask

BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (250, 50, 83), (61, 245, 61)
FIRST, SECOND = create_disk_mask(centre=(20, 16)), create_disk_mask(centre=(26, 46))
LABELS = (FIRST + 2 * SECOND).astype(np.uint8)
FOREGROUND = {1: "foreground"}
COLOUR_CLASSES = {1: "#fa3253", 2: "#3df53d"}


def create_pixels(labels, colours):
    return np.array(colours, np.uint8)[labels.astype(int)]


def save_palette_image(path, indices, colours, **options):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    image.save(path, **options)
    return path


def read_masks(*paths, classes=None):
    """Return the classes, inferred unless given, and each file's (rows, columns) indices."""
    classes = classes or infer_classes(map(inspect_mask, paths))
    return classes, [load_mask(path, open_file(path).scan, classes)[0] for path in paths]


def assert_masks_equal(paths, expected_classes, expected_masks):
    classes, masks = read_masks(*paths)
    assert classes == expected_classes
    assert np.array_equal(masks, expected_masks)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("colour", [WHITE, RED])
def test_palette_order_does_not_change_a_binary_mask(tmp_path, suffix, colour):
    paths = [
        save_palette_image(tmp_path / f"a{suffix}", FIRST, [BLACK, colour]),
        save_palette_image(tmp_path / f"b{suffix}", ~FIRST, [colour, BLACK]),
        save_palette_image(tmp_path / f"empty{suffix}", 0 * FIRST + 1, [colour, BLACK]),
        save_palette_image(tmp_path / f"full{suffix}", 0 * FIRST, [colour, BLACK]),
    ]
    assert_masks_equal(paths, FOREGROUND, [FIRST, FIRST, 0 * FIRST, 0 * FIRST + 1])


@pytest.mark.parametrize(
    ("colours", "expected_classes"),
    [
        ([BLACK, RED, GREEN], COLOUR_CLASSES),
        ([BLACK, (1, 1, 1), (2, 2, 2)], {1: "label 1", 2: "label 2"}),
        ([BLACK, (128, 128, 128), WHITE], {128: "label 128", 255: "label 255"}),
    ],
)
def test_permuted_palettes_are_read_by_colour(tmp_path, colours, expected_classes):
    paths = []
    for order in ([0, 1, 2], [0, 2, 1], [2, 0, 1], [2, 1, 0]):
        palette = [colours[label] for label in order]
        path = tmp_path / f"{len(paths)}.png"
        paths.append(save_palette_image(path, np.argsort(order)[LABELS], palette))
    assert_masks_equal(paths, expected_classes, [LABELS] * 4)


def test_palettes_with_one_colour_each_are_read_by_colour(tmp_path):
    first = save_palette_image(tmp_path / "a.png", FIRST, [BLACK, RED])
    second = save_palette_image(tmp_path / "b.png", SECOND, [BLACK, GREEN])
    assert_masks_equal([first, second], COLOUR_CLASSES, [FIRST, 2 * SECOND])
    with pytest.raises(InputError, match=r"Label 1 is #fa3253 in .*a\.png, but #3df53d in"):
        check_masks_agree([first, second], {1: "liver", 2: "spleen"})


@pytest.mark.parametrize("background", [BLACK, WHITE])
def test_shared_palette_keeps_its_indices(tmp_path, background):
    labels = [LABELS, 2 * SECOND, 0 * LABELS]
    paths = [
        save_palette_image(tmp_path / f"{index}.png", indices, [background, GREEN, RED])
        for index, indices in enumerate(labels)
    ]
    assert_masks_equal(paths, {1: "label 1", 2: "label 2"}, labels)
    check_masks_agree(paths, {1: "liver", 2: "spleen"})


@pytest.mark.parametrize(
    ("colours", "transparency"), [([BLACK, WHITE], 1), ([RED, GREEN], bytes([40, 0]))]
)
def test_transparent_palette_entry_is_background(tmp_path, colours, transparency):
    path = save_palette_image(tmp_path / "a.png", ~FIRST, colours, transparency=transparency)
    assert_masks_equal([path], FOREGROUND, [FIRST])


@pytest.mark.parametrize(("colours", "key"), [([255, 0], 255), ([GREEN, RED], GREEN)])
def test_transparent_colour_key_is_background(tmp_path, colours, key):
    path = save_raster(tmp_path / "a.png", create_pixels(FIRST, colours), transparency=key)
    assert_masks_equal([path], FOREGROUND, [FIRST])


def test_blurred_palette_mask_is_binary(tmp_path):
    grays = cv2.GaussianBlur(FIRST * np.uint8(255), (3, 3), 0.6)
    values, indices = np.unique(grays, return_inverse=True)
    path = save_palette_image(tmp_path / "a.png", indices, values.repeat(3))
    assert_masks_equal([path], FOREGROUND, [FIRST])


@pytest.mark.parametrize("colour", [RED, WHITE, BLACK])
@pytest.mark.parametrize(("opacity", "sigma"), [(1, 0.1), (102, 0.1), (40, 0.6), (255, 0.6)])
def test_paint_of_any_opacity_is_foreground(tmp_path, colour, opacity, sigma):
    alpha = cv2.GaussianBlur(FIRST * np.uint8(opacity), (3, 3), sigma)
    path = save_raster(tmp_path / "a.png", np.dstack([create_pixels(0 * FIRST, [colour]), alpha]))
    assert_masks_equal([path], FOREGROUND, [FIRST])


def test_classes_may_differ_in_opacity(tmp_path):
    pixels = create_pixels(LABELS, [(*WHITE, 0), (*RED, 255), (*GREEN, 60)])
    assert_masks_equal([save_raster(tmp_path / "a.png", pixels)], COLOUR_CLASSES, [LABELS])


def test_black_paint_beside_a_colour_is_rejected(tmp_path):
    pixels = create_pixels(LABELS, [(*BLACK, 0), (*BLACK, 255), (*RED, 255)])
    with pytest.raises(InputError, match="black paint"):
        inspect_mask(save_raster(tmp_path / "a.png", pixels))


def test_random_colours_are_the_same_classes_in_every_file(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(10):
        colours = sorted(map(tuple, random.integers(1, 256, (4, 3)).tolist()), reverse=True)
        blocks = random.integers(0, 5, (8, 8)).repeat(3, 0).repeat(3, 1)
        labels = [blocks, *(blocks * (blocks == label) for label in (4, 2, 0))]
        paths = [
            save_raster(tmp_path / f"{index}.png", create_pixels(indices, [BLACK, *colours]))
            for index, indices in enumerate(labels)
        ]
        names = ["#{:02x}{:02x}{:02x}".format(*colour) for colour in colours]
        assert_masks_equal(paths, dict(enumerate(names, 1)), labels)


@pytest.mark.parametrize("colours", [[(2, 0, 0), (1, 0, 0)], [(255, 0, 0), (250, 0, 0)]])
def test_similar_colours_in_one_file_stay_separate(tmp_path, colours):
    path = save_raster(tmp_path / "a.png", create_pixels(LABELS, [BLACK, *colours]))
    assert np.array_equal(read_masks(path)[1], [LABELS])


def test_thin_region_keeps_its_colour(tmp_path):
    labels = FIRST.astype(np.uint8)
    labels[40] = 2
    path = save_raster(tmp_path / "a.png", create_pixels(labels, [BLACK, RED, GREEN]))
    assert_masks_equal([path], COLOUR_CLASSES, [labels])


def test_configured_colours_select_the_classes(tmp_path):
    classes = parse_classes({1: "spleen #3DF53D", 2: "liver #fa3253"})
    path = save_raster(tmp_path / "a.png", create_pixels(LABELS, [BLACK, GREEN, RED]))
    prediction_path = save_raster(tmp_path / "prediction.png", LABELS)
    assert np.array_equal(read_masks(path, prediction_path, classes=classes)[1], [LABELS] * 2)
    with pytest.raises(InputError, match="colour #fa3253"):
        read_masks(path, classes={1: classes[1]})
    with pytest.raises(InputError, match="End each class name with its colour"):
        read_masks(path, classes={1: "spleen", 2: "liver"})
    with pytest.raises(InputError, match="colours must be unique"):
        parse_classes({1: "a #ff0000", 2: "b #FF0000"})


@pytest.mark.parametrize("colour", [RED, (255, 0, 0), (0, 255, 0), (0, 0, 255), (128, 0, 0)])
def test_jpeg_masks_of_one_colour_are_one_class(tmp_path, colour):
    disks = [create_disk_mask(centre=(21, 27), radius=radius) for radius in (4, 6, 9, 16)]
    paths = [
        save_raster(tmp_path / f"{index}.jpg", create_pixels(disk, [BLACK, colour]), quality=90)
        for index, disk in enumerate(disks)
    ]
    classes, masks = read_masks(*paths)
    assert classes == FOREGROUND
    assert all(
        (mask != disk).sum() <= 0.25 * disk.sum() for mask, disk in zip(masks, disks, strict=True)
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_blurred_masks_with_one_colour_each_are_two_classes(tmp_path, suffix):
    paths = []
    for colour in (RED, GREEN):
        pixels = cv2.GaussianBlur(create_pixels(FIRST, [BLACK, colour]), (3, 3), 0.6)
        paths.append(save_raster(tmp_path / f"{len(paths)}{suffix}", pixels))
    assert [mask[20, 16] for mask in read_masks(*paths)[1]] == [1, 2]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("colours", [[RED, GREEN], [(255, 96, 55), (255, 0, 124)]])
def test_several_blended_colours_are_rejected(tmp_path, suffix, colours):
    pixels = cv2.GaussianBlur(create_pixels(LABELS, [BLACK, *colours]), (3, 3), 0.6)
    with pytest.raises(InputError, match="several colours that blend"):
        inspect_mask(save_raster(tmp_path / f"a{suffix}", pixels))


def test_colour_masks_without_background_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no black or transparent background"):
        read_masks(save_raster(tmp_path / "a.png", create_pixels(FIRST, [WHITE, RED])))


def test_colours_mixed_with_labels_are_rejected_unless_binary(tmp_path):
    red = save_raster(tmp_path / "red.png", create_pixels(FIRST, [BLACK, RED]))
    ones = save_raster(tmp_path / "ones.png", FIRST.astype(np.uint8))
    assert_masks_equal([red, ones], FOREGROUND, [FIRST] * 2)
    with pytest.raises(InputError, match=r"labels\.png identifies classes by label"):
        read_masks(red, save_raster(tmp_path / "labels.png", LABELS))
