"""`sources.json`: the output name of each input, which is kept across calls of `predict`."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from convformer.data.inputs import Input
from convformer.data.names import normalize_name
from convformer.data.submission_names import ACDC_NAME_PATTERN, ISIC_NAME_SUFFIX
from convformer.errors import InputError
from convformer.runtime.files import read_json, write_json
from convformer.runtime.manifest import SOURCES_FILE_NAME, list_prediction_files
from convformer.runtime.outputs import OutputDirectory

_ORIGIN_PATTERN = re.compile(r"(?P<path>.*?)(?P<series> \(series [^/]*\))?", re.DOTALL)


def reserve_output_names(
    output: OutputDirectory, inputs: Sequence[Input], allow_renaming: bool
) -> dict[str, Input]:
    """Give each distinct input a unique output name, and record it in `sources.json`.

    Args:
        output: The output directory.
        inputs: The scans. Several paths of one file count as one input.
        allow_renaming: Whether a name that is not unique may be qualified.

    Raises:
        InputError: If a name is not available, if an output would overwrite an input or a file of
            another origin, or if `sources.json` was edited.
    """
    if output.manifest.is_unverified(SOURCES_FILE_NAME):
        output.adopt_file(SOURCES_FILE_NAME)  # all of its entries are kept
    output.check_replaceable([SOURCES_FILE_NAME])
    path = output.path / SOURCES_FILE_NAME
    stored_origins: dict[str, str] = read_json(path) if path.exists() else {}
    origins_by_name = {name: _resolve_origin(origin) for name, origin in stored_origins.items()}
    inputs_by_origin = {_resolve_origin(item.origin): item for item in inputs}
    assign_names = _assign_unique_names if allow_renaming else _assign_fixed_names
    assigned_origins = assign_names(inputs_by_origin, origins_by_name)
    inputs_by_name = {name: inputs_by_origin[origin] for name, origin in assigned_origins.items()}

    input_paths = {path.resolve() for item in inputs for path in item.files}
    for name in inputs_by_name:
        for path in (output.path / file_name for file_name in list_prediction_files(name)):
            if path.exists() and (name not in stored_origins or path.resolve() in input_paths):
                raise InputError(
                    f"{path} would be overwritten, but it is an input or is not listed in "
                    f"{SOURCES_FILE_NAME} as an output of predict. Choose another output directory."
                )
    staging_directory = output.create_staging_directory()
    write_json(staging_directory / SOURCES_FILE_NAME, stored_origins | assigned_origins)
    output.publish_files(staging_directory)
    return inputs_by_name


def _resolve_origin(origin: str) -> str:
    """Resolve the symbolic links and `..` in the path of an `Input.origin`."""
    match = _ORIGIN_PATTERN.fullmatch(origin)
    assert match is not None
    return os.path.realpath(match["path"]) + (match["series"] or "")


def _assign_fixed_names(
    inputs_by_origin: Mapping[str, Input], origins_by_name: Mapping[str, str]
) -> dict[str, str]:
    """Return the origin of each input by its own name, which no other origin may have."""
    owners = {normalize_name(name): origin for name, origin in origins_by_name.items()}
    for origin, item in inputs_by_origin.items():
        if (owner := owners.setdefault(normalize_name(item.name), origin)) != origin:
            raise InputError(
                f"{owner} and {origin} have the same submission name, {item.name}. Predict them "
                "into separate output directories."
            )
    return {item.name: origin for origin, item in inputs_by_origin.items()}


def _assign_unique_names(
    inputs_by_origin: Mapping[str, Input], origins_by_name: Mapping[str, str]
) -> dict[str, str]:
    """Return the origin of each input by its earlier name, or else by the first unused name."""
    names_by_origin = {
        origin: name
        for name, origin in origins_by_name.items()
        if origin in inputs_by_origin and not _is_submission_name(name, inputs_by_origin[origin])
    }
    reserved_names = set(map(normalize_name, origins_by_name))
    stem_counts = Counter(normalize_name(item.name) for item in inputs_by_origin.values())
    generators: dict[str, Iterator[str]] = {}  # shared, so that numbering does not restart from 2
    for origin, item in inputs_by_origin.items():
        if origin not in names_by_origin:
            parent_name = item.files[0].absolute().parents[1 if item.series else 0].name
            candidates = generators.setdefault(
                f"{parent_name}/{item.name}",
                _generate_candidate_names(item.name, parent_name, stem_counts),
            )
            name = next(name for name in candidates if normalize_name(name) not in reserved_names)
            reserved_names.add(normalize_name(name))
            names_by_origin[origin] = name
    return {names_by_origin[origin]: origin for origin in inputs_by_origin}


def _is_submission_name(name: str, item: Input) -> bool:
    """Whether `name` comes from a call with a submission format, whose label values differ."""
    is_acdc_name = ACDC_NAME_PATTERN.fullmatch(name) is not None and name != item.name
    return is_acdc_name or name == item.name + ISIC_NAME_SUFFIX


def _generate_candidate_names(
    stem: str, parent_name: str, stem_counts: Counter[str]
) -> Iterator[str]:
    """Yield the stem, `<parent>_<stem>`, then numbered names, skipping other inputs' stems."""
    qualified_name = f"{parent_name}_{stem}"
    if stem_counts[normalize_name(stem)] == 1:
        yield stem
    if not stem_counts[normalize_name(qualified_name)]:
        yield qualified_name
    for number in itertools.count(2):
        yield f"{qualified_name}_{number}"
