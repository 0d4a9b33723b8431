import numpy as np
from helpers import create_disk_mask, save_raster

from convformer.data.datasets.ich import Ich
from convformer.data.labels import infer_classes


def test_jpeg_slices_are_stacked_in_numeric_order_with_their_masks(tmp_path):
    for patient in ("049", "050"):
        for window in ("brain", "bone"):
            for number in (2, 9, 10):  # an incomplete scan
                pixels = np.full((48, 64), number * 10 * (window == "brain"), np.uint8)
                save_raster(tmp_path / f"Patients_CT/{patient}/{window}/{number}.jpg", pixels)
    bleed = create_disk_mask()
    save_raster(tmp_path / "Patients_CT/049/brain/10_HGE_Seg.jpg", bleed * np.uint8(255))
    cases, problems = Ich(tmp_path, classes=None, split_seed=0).find()
    classes = infer_classes(case.inspect_ground_truth() for case in cases)
    image = cases[0].open().scan
    assert (problems, classes) == ([], {1: "foreground"})
    assert image.pixels[:, 0, 0, 0].tolist() == [20, 90, 100]
    assert np.array_equal(cases[0].load_ground_truth(image, classes), [0 * bleed, 0 * bleed, bleed])
    assert not cases[1].load_ground_truth(image, classes).any()
