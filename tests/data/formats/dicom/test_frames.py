import numpy as np
import pytest
from dicom_helpers import (
    VOLUME,
    create_enhanced_image,
    create_image,
    create_item,
    create_series,
    open_only_input,
    read_gray_pixels,
    save_images,
)


def create_region(delta_x_cm, delta_y_cm, spatial_format=1):
    return create_item(
        RegionSpatialFormat=spatial_format,
        PhysicalUnitsXDirection=3,
        PhysicalUnitsYDirection=3,
        PhysicalDeltaX=delta_x_cm,
        PhysicalDeltaY=delta_y_cm,
    )


def test_enhanced_file_equals_classic_series(tmp_path):
    slices = create_series()
    for index, image in enumerate(slices):
        image.RescaleSlope, image.RescaleIntercept = 1, -index
    save_images(tmp_path / "classic", slices)
    save_images(tmp_path / "enhanced", [create_enhanced_image([slices[i] for i in (2, 0, 3, 1)])])
    classic, enhanced = (open_only_input(tmp_path / name).scan for name in ("classic", "enhanced"))
    assert np.array_equal(enhanced.pixels[..., 0], VOLUME - np.arange(4)[:, None, None])
    assert enhanced.spacing_mm == (5, 2, 3)
    assert np.array_equal(enhanced.affine, classic.affine)


def test_enhanced_cine_is_ordered_by_trigger_time(tmp_path):
    late, early = create_series(VOLUME + 1, TriggerTime=40), create_series(TriggerTime=0)
    save_images(tmp_path, [create_enhanced_image(late + early)])
    assert np.array_equal(read_gray_pixels(tmp_path), [VOLUME, VOLUME + 1])


def test_classic_multi_frame_file_with_slice_spacing_is_a_volume(tmp_path):
    detector = create_item(
        ImagePositionPatient=[0, 0, 0], ImageOrientationPatient=[1, 0, 0, 0, 1, 0]
    )
    image = create_image(VOLUME, Modality="NM", PixelSpacing=[2, 3], SpacingBetweenSlices=-4)
    image.DetectorInformationSequence = [detector]
    save_images(tmp_path, [image])
    scan = open_only_input(tmp_path).scan
    assert scan.spacing_mm == (4, 2, 3)
    assert np.array_equal(scan.pixels[..., 0], VOLUME[::-1])


@pytest.mark.parametrize(
    ("attributes", "expected_mm"),
    [
        ({"ImagerPixelSpacing": [0.2, 0.1]}, (1, 0.2, 0.1)),
        ({"ImagerPixelSpacing": [0.2, 0.1], "PixelSpacing": [0.3, 0.4]}, (1, 0.3, 0.4)),
        ({"ImagerPixelSpacing": [0.2, 0.1], "PixelSpacing": [0, 0]}, (1, 0.2, 0.1)),
        (
            {"ImagerPixelSpacing": [0.2, 0.1], "EstimatedRadiographicMagnificationFactor": 2},
            (1, 0.1, 0.05),
        ),
        (
            {"SequenceOfUltrasoundRegions": [create_region(1, 1, 3), create_region(0.02, 0.03)]},
            (1, 0.3, 0.2),
        ),
        ({"SequenceOfUltrasoundRegions": [create_region(1, 1), create_region(2, 2)]}, None),
        ({}, None),
    ],
)
def test_pixel_spacing_of_2d_image(tmp_path, attributes, expected_mm):
    save_images(tmp_path, [create_image(VOLUME[0], Modality="DX", **attributes)])
    assert open_only_input(tmp_path).scan.spacing_mm == expected_mm
