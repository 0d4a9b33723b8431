import numpy as np
import pytest
from helpers import create_overrides, write_raster_dataset


@pytest.fixture
def voxels():
    """A volume in which every voxel and every axis length is distinct."""
    return np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)


@pytest.fixture
def multi_visit_overrides(tmp_path):
    """The overrides for a data set of five patients with two visits each."""
    names = [f"p{patient:03d}_v{visit}" for patient in range(1, 6) for visit in (1, 2)]
    write_raster_dataset(tmp_path / "images", tmp_path / "masks", names)
    pattern = r"dataset.patient_pattern=^(p\d+)_"
    return create_overrides("folder", tmp_path, tmp_path / "out", pattern)
