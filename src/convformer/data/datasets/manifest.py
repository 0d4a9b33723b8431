"""A manifest: a CSV with a row for each case, which lists its files, its patient and its split."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from convformer.data import names
from convformer.data.case import DiscoveryResult
from convformer.data.modalities import MASK_WORD, sort_channel_files, split_modality
from convformer.data.patients import LocatedCase
from convformer.data.split_file import parse_split_name
from convformer.data.split_table import Table, assign_roles, normalize_header, read_table
from convformer.errors import InputError, catch_input_error

MANIFEST_NAME = "manifest.csv"

# These match the result of `normalize_header`.
_PATH_WORD = re.compile(r"(path|file|name)s?")
_MASK_HEADER = re.compile(rf".*({MASK_WORD}|annotation|target)(s|map|image)?\d*")
_IMAGE_HEADER = re.compile(r"(?:image|img|scan|volume|input|channel|mri?)s?")
_MISSING_COLUMN_MESSAGE = (
    "{path} lists no {role} files. Give each case a row, with the path of a NIfTI, NRRD, MHA, PNG, "
    "JPEG, TIFF or BMP file in the column {role}."
)


def read_manifest_table(path: Path) -> Table:
    """Read the rows below the first one that has an image header and a mask header.

    Raises:
        InputError: If the file is unreadable, has no such row, or lists no mask files.
    """

    def is_header(row: Sequence[str]) -> bool:
        titles = [title for title in row if title and not names.get_extension(Path(title))]
        return any(map(_is_mask_header, titles)) and any(map(_is_image_header, titles))

    table = read_table(path, is_header, "the columns image and mask, and optionally patient")
    if not any(map(_is_mask_header, _list_file_columns(table).values())):
        raise InputError(_MISSING_COLUMN_MESSAGE.format(path=path, role="mask"))
    return table


def find_manifest_cases(path: Path) -> tuple[DiscoveryResult, list[str]]:
    """Create a case for each row. Relative paths start at the directory of `path`.

    Returns:
        The cases with a message for each invalid row, and the modality of each channel, if the
        headers state it.

    Raises:
        InputError: If the file is unreadable or has no rows, or its columns are ambiguous.
    """
    header, rows = table = read_manifest_table(path)
    image_indices, mask_index = _find_file_columns(path, table)
    roles = assign_roles(path, table, skipped_indices=[*image_indices, mask_index])
    result, files = DiscoveryResult([], []), {}
    for line_number, row in rows.items():
        cells = dict(enumerate(row))
        location = f"{path}, line {line_number}"
        try:
            paths = [
                _find_file(path, location, header[index], cells.get(index, ""))
                for index in (*image_indices, mask_index)
            ]
            if len(set(paths)) < len(paths):
                raise InputError(f"{location}: two columns have the same file. Correct one.")
            files[line_number] = paths
        except InputError as error:
            result.problems.append(str(error))
    if not files:
        return result, []

    # `predict` orders channels by their file names, so the columns are put into that order.
    first_images = next(iter(files.values()))[:-1]
    order = list(map(first_images.index, sort_channel_files(first_images)))
    directory = Path(os.path.commonpath([paths[order[0]].parent for paths in files.values()]))
    patients: dict[str, str] = {}  # the first spelling of each
    for line_number, (*images, mask) in files.items():
        cells_by_role = roles[line_number]
        if patient := cells_by_role.get("patient"):
            key = names.normalize_name(patient).rstrip(".")
            cells_by_role["patient"] = patients.setdefault(key, patient)
        location, channels = f"{path}, line {line_number}", [images[index] for index in order]
        case = catch_input_error(_create_case, location, cells_by_role, channels, mask, directory)
        if isinstance(case, InputError):
            result.problems.append(str(case))
        else:
            result.cases.append(case)
    modalities = [_parse_modality(header[image_indices[index]]) for index in order]
    return result, list(filter(None, modalities)) if all(modalities) else []


def _remove_path_words(title: str) -> str:
    return _PATH_WORD.sub("", normalize_header(title))


def _is_mask_header(title: str) -> bool:
    return bool(_MASK_HEADER.fullmatch(_remove_path_words(title)))


def _parse_modality(title: str) -> str | None:
    return split_modality(_IMAGE_HEADER.sub("", _remove_path_words(title)))[1]


def _is_image_header(title: str) -> bool:
    """Whether the title is like "image", "image_2", "File name" or "T1 path"."""
    remainder = _IMAGE_HEADER.sub("", _remove_path_words(title))
    is_generic = re.search(r"[^\W\d_]", title) and re.fullmatch(r"\d*", remainder)
    return bool(is_generic or _parse_modality(title))


def _list_file_columns(table: Table) -> dict[int, str]:
    """Return the title of each column that has the name of a scan file, by index."""
    columns = zip_longest(table.header, *table.rows.values(), fillvalue="")
    return {
        index: title
        for index, (title, *cells) in enumerate(columns)
        if any(names.get_extension(Path(cell)) for cell in cells)
    }


def _find_file_columns(path: Path, table: Table) -> tuple[list[int], int]:
    """Return the indices of the image columns and of the mask column, among those of file names."""
    image_indices, mask_indices = [], []
    for index, title in _list_file_columns(table).items():
        if _is_mask_header(title):
            mask_indices.append(index)
        elif _is_image_header(title) or _IMAGE_HEADER.match(normalize_header(title)):
            image_indices.append(index)
        elif not normalize_header(title).startswith("case"):
            raise InputError(
                f"{path}: column {index + 1}, {title!r}, lists files. If they are a further "
                "channel, rename it to image_2 or similar; otherwise delete it."
            )
    if len(mask_indices) > 1:
        titles = " and ".join(repr(table.header[index]) for index in mask_indices)
        raise InputError(f"{path} has the mask columns {titles}. Keep one.")
    if not image_indices:
        raise InputError(_MISSING_COLUMN_MESSAGE.format(path=path, role="image"))
    return image_indices, mask_indices[0]


def _find_file(manifest_path: Path, location: str, title: str, cell: str) -> Path:
    if not cell:
        raise InputError(f"{location}: the column {title!r} is empty. Fill it in.")
    path = manifest_path.absolute().parent / cell.replace("\\", "/")
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises on an overlong name)
        raise InputError(
            f"{location}: {path} does not exist. Give a path that is absolute, or relative to the "
            "manifest's directory."
        )
    return path.parent.resolve() / path.name if ".." in path.parts else path


def _create_case(
    location: str, cells: Mapping[str, str], images: Sequence[Path], mask: Path, directory: Path
) -> LocatedCase:
    """`cells` are by role, and `directory` is the deepest one that holds every first image."""
    if empty_roles := [role for role, cell in cells.items() if not cell]:
        raise InputError(f"{location}: the {empty_roles[0]} is empty. Fill it in.")
    *directories, _ = images[0].relative_to(directory).parts
    stem = names.get_stem(images[0])
    if len(images) > 1:
        stem = split_modality(names.CHANNEL_SUFFIX.sub("", stem))[0]
    parts = directories if directories[-1:] == [stem] else [*directories, stem]
    name = cells.get("case") or "_".join(filter(None, parts)) or directory.name
    name = names.format_file_stem(name)
    return LocatedCase(
        name,
        cells.get("patient", name),
        tuple(images),
        (mask,),
        split_name=parse_split_name(cells["split"], location) if "split" in cells else None,
        directories=tuple(directories),
        has_stated_patient="patient" in cells,
    )
