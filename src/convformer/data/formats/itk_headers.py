"""The NRRD and MetaImage header fields that ITK ignores or rejects."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from convformer.data.formats.volume import compute_unit_normal
from convformer.errors import InputError

Fields = dict[str, str]  # values by field name, in lower case and without spaces

_MM_PER_UNIT = {
    r"å|angstrom": 1e-7,
    r"nm|nanomet(er|re)": 1e-6,
    r"[uμ]m|micron|micromet(er|re)": 1e-3,
    r"mm|millimet(er|re)": 1.0,
    r"cm|centimet(er|re)": 10.0,
    r"m|met(er|re)": 1000.0,
    r"in|inche?": 25.4,
    r"\?*|unknown|none|px|pixel|voxel": 1.0,
}
# AnatomicalOrientation names the side where each axis starts, so "RAI" is the identity in LPS.
_DIRECTION_FROM_SIDE = dict(zip("RAILPS", [*np.eye(3), *-np.eye(3)], strict=True))
_DOMAIN_KINDS = ("domain", "space", "time", "???", "none")
_STORAGE_FIELDS = ("type", "endian", "encoding", "byteskip")


def parse_unit(unit: str, path: Path) -> float:
    """Return the length of a header's unit in mm; 1 if the header states none.

    Raises:
        InputError: If `unit` is not a known unit of length.
    """
    for pattern, length_mm in _MM_PER_UNIT.items():
        if re.fullmatch(f"({pattern})s?", unit.strip().casefold()) and unit != "ms":
            return length_mm
    raise InputError(
        f'{path} has the unit "{unit}" on a spatial axis, expected nm, um, mm, cm, m or inch. '
        "Repair its header."
    )


def read_metaimage_fields(path: Path) -> Fields:
    """Read the header of a file that ITK has recognised as MetaImage."""
    fields: Fields = {}
    with path.open(encoding="latin-1") as file:
        for line in file:
            name, _, value = line.partition("=")
            fields[name.strip().lower()] = value.strip()
            if "elementdatafile" in fields:
                break
    return fields


def has_transform_matrix(fields: Fields) -> bool:
    """Whether a MetaImage header has axis directions, under any of their three names."""
    return not fields.keys().isdisjoint(("transformmatrix", "rotation", "orientation"))


def parse_anatomical_orientation(fields: Fields) -> np.ndarray | None:
    """Return the LPS axis directions, as columns, of a MetaImage that has no matrix for them."""
    code = fields.get("anatomicalorientation", "").upper()
    if has_transform_matrix(fields) or not re.fullmatch("[RAILPS]{3}", code):
        return None
    return np.column_stack([_DIRECTION_FROM_SIDE[side] for side in code])


def read_nrrd_fields(path: Path) -> tuple[Fields, int]:
    """Return the fields and the line count of an NRRD header; no fields for any other file."""
    fields, line_count = {}, 1
    with path.open("rb") as file:
        if not file.readline(16).startswith(b"NRRD"):
            return {}, 0
        for line in file:
            line_count += 1
            if not line.strip():
                break
            if match := re.match(r"([A-Za-z ]+): (.*)", line.decode(errors="replace")):
                fields[match[1].replace(" ", "").lower()] = match[2].strip()
    return fields, line_count


def parse_space_units(fields: Fields) -> list[str]:
    """Return the unit of each coordinate of an NRRD's space; empty if the header has none."""
    return re.findall(r'"([^"]*)"', fields.get("spaceunits", ""))


@contextmanager
def provide_readable_nrrd(path: Path, fields: Fields, line_count: int) -> Iterator[Path]:
    """Yield `path` or, if ITK would reject its axes, a temporary header for the same data.

    Args:
        path: An NRRD file.
        fields: The first result of `read_nrrd_fields`.
        line_count: The second.
    """
    axis_fields = _rewrite_axis_fields(fields)
    if axis_fields is None:
        yield path
        return
    is_detached = "datafile" in fields
    data_path = (path.parent / fields["datafile"] if is_detached else path).absolute()
    lines = [
        "NRRD0005",
        *axis_fields,
        *(f"{name}: {fields[name]}" for name in _STORAGE_FIELDS if name in fields),
        f"line skip: {int(fields.get('lineskip', 0)) + (0 if is_detached else line_count)}",
        f"data file: {data_path}\n",
    ]
    with TemporaryDirectory() as directory:
        header_path = Path(directory, "header.nhdr")
        header_path.write_bytes(os.fsencode("\n".join(lines)))
        yield header_path


def _rewrite_axis_fields(fields: Fields) -> list[str] | None:
    """Return equivalent header lines with one domain axis for each coordinate of the space."""
    sizes = fields.get("sizes", "").split()
    kinds = fields.get("kinds", "domain " * len(sizes)).lower().split()
    directions = re.findall(r"\(.*?\)|none", fields.get("spacedirections", ""))
    lines = [f"{name}: {fields[name]}" for name in ("space", "spacedimension") if name in fields]
    if not lines:
        return None
    if not directions:  # a space without directions does not orient the axes
        lines = [f"{name}: {fields[name]}" for name in ("spacings", "units") if name in fields]
    else:
        vectors = [direction.strip("()").split(",") for direction in directions if "(" in direction]
        frame_axes = [
            axis
            for axis, (direction, kind) in enumerate(zip(directions, kinds, strict=True))
            if direction == "none" and kind in _DOMAIN_KINDS
        ]
        is_slice_in_3d = [len(vector) for vector in vectors] == [3, 3]
        if not (frame_axes or is_slice_in_3d):
            return None
        for axis in frame_axes:  # as 3D Slicer stores a sequence
            kinds[axis] = "list"
            lines.append(f"axis {axis} index type:=numeric")
        if is_slice_in_3d:
            normal = compute_unit_normal(*np.array(vectors, float))
            sizes, kinds = [*sizes, "1"], [*kinds, "domain"]
            directions.append(f"({','.join(map(str, normal))})")
        lines.append(f"space directions: {' '.join(directions)}")
        if "spaceorigin" in fields:
            lines.append(f"space origin: {fields['spaceorigin']}")
    axis_lines = [f"sizes: {' '.join(sizes)}", f"kinds: {' '.join(kinds)}"]
    return [f"dimension: {len(sizes)}", *axis_lines, *lines]
