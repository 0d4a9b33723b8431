import numpy as np
import pytest
import SimpleITK as sitk

from convformer.data.case import Case
from convformer.evaluation import batching


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".png"])
def test_batches_respect_voxel_limit(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(batching, "MAX_BATCH_VOXEL_COUNT", 100)
    cases = []
    for name, row_count in zip("abcdefg", (4, 6, 20, 3, None, 3, 3), strict=True):
        path = tmp_path / f"{name}{extension}"
        if row_count is not None:
            sitk.WriteImage(sitk.GetImageFromArray(np.zeros((row_count, 10), np.uint8)), path)
        cases.append(Case(name, name, (path,), (path,)))
    batches = batching.generate_case_batches(cases, "")
    batch_names = ["".join(case.name for case in batch) for batch in batches]
    assert batch_names == ["ab", "c", "d", "e", "fg"]
