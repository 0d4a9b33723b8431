"""The geometry of a NIfTI header, whose sform, qform and pixdim may be absent or disagree."""

from typing import Any, NamedTuple

import numpy as np

from convformer.data.formats.volume import LPS_TO_RAS, compute_unit_normal, is_invertible
from convformer.data.scan import SPACING_TOLERANCE, compute_directions

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns; other codes are mm or unknown
_SPACE_UNIT_BITS = 0b111
_SCANNER_CODE = 1


class NiftiGeometry(NamedTuple):
    """The arguments of `VolumeSource` that describe the grid."""

    affine: np.ndarray
    spacing_mm: list[float]
    has_orientation: bool
    alternative_affines: list[np.ndarray]


def read_nifti_geometry(stored_header: Any) -> NiftiGeometry:
    """Take the orientation from the sform, else from the qform, else use the axes as stored.

    Args:
        stored_header: A nibabel header whose `pixdim` may be negative, zero or NaN. If no field
            gives the spacing of an axis, it is 0 in the result.
    """
    header = stored_header.copy()
    shape = (*header.get_data_shape(), 1)[:3]
    stored_pixdim = np.nan_to_num(header["pixdim"][1:4].astype(float), posinf=0, neginf=0)
    signs = np.where(stored_pixdim < 0, -1, 1)
    # A single slice needs no thickness.
    pixdim = np.where((stored_pixdim == 0) & np.equal(shape, 1), 1, np.abs(stored_pixdim))
    header["pixdim"][1:4] = np.where(pixdim == 0, 1, pixdim)
    sform, qform = _read_sform(header, shape), _read_qform(header)

    stated = [form for form in (sform, qform) if form is not None]
    form = stated[0] if stated else LPS_TO_RAS @ np.diag([*signs, 1])
    spacing = pixdim
    if sform is not None and _overrides_pixdim(sform, pixdim, header):
        spacing = np.linalg.norm(sform[:3, :3], axis=0)
    # nibabel reads the sform unscaled, or else a centred LAS grid. ITK always applies pixdim.
    nibabel_affine = stated[0] if stated else header.get_base_affine()
    alternatives = [nibabel_affine]
    alternatives += [_replace_spacing(other, header["pixdim"][1:4] * signs) for other in stated]
    if len(header.get_data_shape()) == 2:  # ITK drops the third coordinate
        alternatives.append(np.eye(4))
        alternatives[-1][:2, [0, 1, 3]] = _replace_spacing(form, pixdim)[:2, [0, 1, 3]]

    scale = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) & _SPACE_UNIT_BITS, 1.0)
    to_mm = np.diag([scale, scale, scale, 1])
    return NiftiGeometry(
        to_mm @ _replace_spacing(form, spacing),
        (spacing * scale).tolist(),
        bool(stated),
        # An image that nibabel creates from an affine alone has no unit.
        [nibabel_affine, *(to_mm @ alternative for alternative in alternatives)],
    )


def _read_sform(header: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return None if the sform is absent or degenerate."""
    sform, code = header.get_sform(coded=True)
    if code and shape[2] == 1 and not sform[:3, 2].any():
        sform[:3, 2] = compute_unit_normal(sform[:3, 0], sform[:3, 1])
    return sform if code and is_invertible(sform) else None


def _read_qform(header: Any) -> np.ndarray | None:
    """Return None if the qform is absent or degenerate."""
    try:
        qform, code = header.get_qform(coded=True)
    except ValueError:  # the quaternion is longer than 1
        return None
    return qform if code and is_invertible(qform) else None


def _overrides_pixdim(sform: np.ndarray, pixdim: np.ndarray, header: Any) -> bool:
    """Whether the spacing is the length of the sform's axes rather than `pixdim`."""
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    if np.allclose(lengths, 1, atol=1e-3) and not np.isin(pixdim, (0, 1)).all():
        return False  # the sform is a placeholder, as in ACDC
    if (pixdim == 1).all() or not pixdim.all():  # pixdim was never set
        return True
    axes = slice(len(header.get_data_shape()))
    if np.allclose(lengths[axes], pixdim[axes], rtol=SPACING_TOLERANCE):
        return False
    if np.isclose(abs(np.linalg.det(sform)), pixdim.prod(), rtol=SPACING_TOLERANCE, atol=0):
        return True  # the grid is sheared, and pixdim has the perpendicular slice distance
    # Beside a qform, such an sform is a registration, which scales the patient to a template.
    is_registration = header["qform_code"] and header["sform_code"] != _SCANNER_CODE
    return not is_registration


def _replace_spacing(affine: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    scaled = affine.copy()
    scaled[:3, :3] = compute_directions(affine) * spacing
    return scaled
