"""Scoring of masks that another tool predicted."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from convformer.data import names
from convformer.data.case import Case
from convformer.data.datasets import acdc, nnunet
from convformer.data.formats.loading import open_file
from convformer.data.label_scheme import LabelScheme
from convformer.data.labels import Classes, infer_classes
from convformer.data.masks import check_masks_agree, find_common_grid
from convformer.data.preprocess import Preprocessing
from convformer.data.scan import Source
from convformer.data.submission_names import find_acdc_phases, format_acdc_name, match_acdc_file
from convformer.errors import DataErrors, InputError
from convformer.evaluation.batching import map_cases
from convformer.evaluation.scoring import release_pixels, score_case
from convformer.runs.scores import Score
from convformer.runtime.outputs import list_generated_files

_NNUNET_MASK_DIRECTORIES = ("labelstr", "labelsts", "gt_segmentations")


def find_ground_truth_cases(directory: Path) -> tuple[list[Case], Classes]:
    """Create a case for each mask in `directory`. The mask also serves as the case's image.

    Files named as in ACDC get ACDC's classes, patients, phases and groups. Otherwise each case is
    its own patient, and the classes are inferred from the masks' values, unless nnU-Net's
    `dataset.json` beside `directory` has an ignore label or regions.

    Raises:
        InputError: If there are no masks, or their values are not labels.
    """
    overlay_paths = {
        path for path in list_generated_files(directory) if path.parent == directory / "overlays"
    }
    paths = [path for path in names.find_scan_files(directory) if path not in overlay_paths]
    if acdc_cases := _find_acdc_cases(paths):
        return acdc_cases, acdc.CLASSES
    if not paths:
        raise InputError(f"There are no masks in {directory}. Check the path.")
    scheme, classes = _read_nnunet_labels(directory.resolve())
    cases = []
    for path in paths:
        name = names.MASK_SUFFIX.sub("", names.get_case_name(path, directory))
        cases.append(Case(name, name, (path,), (path,), label_scheme=scheme))
    return cases, classes or infer_classes(map_cases(Case.inspect_ground_truth, cases, "reading"))


def score_mask_directory(
    directory: Path,
    cases: Sequence[Case],
    classes: Classes,
    preprocessing: Preprocessing,
    only_predicted: bool,
) -> list[Score]:
    """Score predicted masks against the ground truth of `cases`.

    Args:
        directory: Holds the masks, each named after a case, after its image's unique stem, or as
            the ACDC and ISIC challenges require.
        cases: The cases to score.
        classes: Foreground class names by label.
        preprocessing: Defines the grid of `hd_row`.
        only_predicted: Whether to skip cases that have no mask.

    Raises:
        InputError: If no mask matches any case. Otherwise it lists every case whose mask is
            missing, ambiguous, unreadable or on another grid.
    """
    mask_index = names.MaskIndex(
        (names.get_case_name(path, directory), path) for path in names.find_scan_files(directory)
    )
    stem_counts = Counter(names.get_stem(case.images[0]) for case in cases)

    def find_mask_paths(case: Case) -> list[Path]:
        stem = names.get_stem(case.images[0])
        paths = mask_index.find_masks(case.name)
        paths = paths or (mask_index.find_masks(stem) if stem_counts[stem] == 1 else [])
        if case.phase:
            paths = paths + mask_index.find_masks(format_acdc_name(case.patient, case.phase))
        return list(dict.fromkeys(paths))

    def score_mask(case: Case) -> list[Score]:
        if len(paths := find_mask_paths(case)) != 1:
            remedy = (
                f"Keep one of {', '.join(map(str, paths))}."
                if paths
                else "Pass --only-predicted to skip cases that have none."
            )
            raise InputError(
                f"{directory} has {len(paths)} masks for the case {case.name}, expected exactly 1. "
                + remedy
            )
        source = _open_grid(case, paths[0])
        prediction = case.load_mask_file(paths[0], source.scan, classes)
        ground_truth = case.load_ground_truth(source.scan, classes)
        return score_case(case, source, prediction, ground_truth, classes, preprocessing)

    def score_or_describe_error(case: Case) -> list[Score] | str:
        try:
            return score_mask(case)
        except InputError as error:
            return str(error)  # the exception's traceback would keep the masks in memory

    if not any(map(find_mask_paths, cases)):
        raise InputError(f"No mask in {directory} is named after a case, such as {cases[0].name}.")
    selected_cases = [case for case in cases if find_mask_paths(case) or not only_predicted]
    predicted_paths = [path for case in selected_cases for path in find_mask_paths(case)]
    # Only these files have palettes or segment names, and others may be too large to read at once.
    extensions = (".seg.nrrd", *names.RASTER_EXTENSIONS)
    check_masks_agree(
        (path for path in predicted_paths if names.get_extension(path) in extensions),
        cases[0].label_scheme.extend_classes(classes),
    )
    results = map_cases(score_or_describe_error, selected_cases, "scoring")
    if error_messages := [result for result in results if isinstance(result, str)]:
        raise DataErrors(error_messages, max_shown=None)
    return [score for result in results if isinstance(result, list) for score in result]


def _read_nnunet_labels(directory: Path) -> tuple[LabelScheme, Classes | None]:
    """Return the scheme and the classes of nnU-Net's masks, if their values alone would mislead."""
    if directory.name.lower() in _NNUNET_MASK_DIRECTORIES:
        classes = nnunet.read_classes(directory.parent)
        if (scheme := nnunet.read_label_scheme(directory.parent)) != LabelScheme():
            return scheme, classes
    return LabelScheme(), None


def _open_grid(case: Case, prediction_path: Path) -> Source:
    """Open the grid on which a case is scored, without its pixels."""
    if case.images == case.masks:  # from `find_ground_truth_cases`
        source = open_file(case.masks[0], as_mask=True)
        source.frames = [find_common_grid(source.scan, prediction_path)]
    else:
        source = case.open()
    release_pixels(source)
    return source


def _read_acdc_group(directory: Path) -> str | None:
    paths = (path for path in directory.iterdir() if path.name.lower() == "info.cfg")
    return next((acdc.read_info_file(path).group for path in paths), None)


def _find_acdc_cases(paths: Sequence[Path]) -> list[Case]:
    """Create cases from ACDC's `_gt` files or, if there are none, from all files with its names."""
    matches = {path: match for path in paths if (match := match_acdc_file(path))}
    if not all(
        path in matches and names.get_extension(path) in names.NIFTI_EXTENSIONS for path in paths
    ):  # among other files, only the download's exact names identify ACDC
        matches = {
            path: match
            for path, match in matches.items()
            if acdc.FRAME_PATTERN.fullmatch(names.get_stem(path))
        }
    mask_paths = [path for path in matches if names.MASK_SUFFIX.search(names.get_stem(path))]
    phases = find_acdc_phases(mask_paths or matches)
    return [
        Case(
            matches[path][0],
            matches[path]["patient"].lower(),
            (path,),
            (path,),
            phase=phases.get(path),
            group=_read_acdc_group(path.parent),
        )
        for path in mask_paths or matches
    ]
