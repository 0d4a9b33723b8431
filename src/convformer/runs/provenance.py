"""The images that a checkpoint's weights were trained or selected on, by their content digests."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from convformer.data.case import Case
from convformer.data.prepare import PreparedDataset
from convformer.data.splits import Split
from convformer.errors import InputError
from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.dataset import load_run_dataset
from convformer.runs.directory import Run
from convformer.runtime.files import compute_file_digest

log = logging.getLogger(__name__)

CHECKPOINT_KEY = "seen_images"

# "train" or "validation", by image digest. It includes those of every `init_from` ancestor.
SeenImages = dict[str, str]


def collect_seen_images(
    data: PreparedDataset, init_from: str | None, output_root: Path
) -> SeenImages:
    """Return the images that a run's weights will have seen after training on `data`.

    Args:
        data: The run's data.
        init_from: The run or checkpoint that provides the initial weights, if any.
        output_root: Is searched for the run of a copied checkpoint that stores no digests.

    Raises:
        InputError: If the initial weights have seen an image of the test split.
    """
    own_images = _select_seen_images(data, data.split.get_split_names())
    if not init_from:
        return own_images
    inherited = read_seen_images(Path(init_from), data, output_root)
    test_cases = data.get_split_cases("test")
    if leaked := [case.name for case in test_cases if _get_digest(data, case) in inherited]:
        raise InputError(
            f"init_from: the weights of {init_from} were trained or selected on {len(leaked)} of "
            f"this run's {len(test_cases)} test cases, such as {leaked[0]}. Test on other "
            "patients: use that run's dataset.split_seed and dataset.fold, or a dataset.split_file."
        )
    validation_cases = data.get_split_cases("validation")
    if count := sum(inherited.get(_get_digest(data, c)) == "train" for c in validation_cases):
        log.warning("%s was trained on %d of this run's validation cases.", init_from, count)
    return _merge_splits([*own_images.items(), *inherited.items()])


def read_seen_images(path: Path, data: PreparedDataset, output_root: Path) -> SeenImages:
    """Return the images that the weights of a checkpoint, or of a run's `best.pt`, have seen.

    Version 0.1.0 stored no digests. They are then computed from the data of the checkpoint's run.

    Args:
        path: A checkpoint or a run directory.
        data: Is matched to that run by name if the run's own data is unavailable.
        output_root: Is searched for that run if the checkpoint is outside a run directory.
    """
    path = Run(path).best_path if path.is_dir() else path
    if (stored := load_checkpoint(path).get(CHECKPOINT_KEY)) is not None:
        return dict(stored)
    run = _find_source_run(path, output_root)
    if run is None:
        log.warning("%s does not record its training images, and has no run.json beside it.", path)
        return {}
    record = run.require_record()
    source = data
    if data.fingerprint != record.data.fingerprint:
        try:
            source = load_run_dataset(run, require_unchanged=False)
        except (InputError, OSError):
            log.warning("The data of %s is unreadable; its cases are matched by name.", path)
    stored_splits = record.get_split_names()
    split_names = {
        case.patient: split_name
        for case in source.cases
        if (split_name := stored_splits.get(record.data.get_patient(case.name)))
        in ("train", "validation")
    }
    seen = list(_select_seen_images(source, split_names).items())
    if ancestor := run.config_path.exists() and run.read_config().get("init_from"):
        ancestor_path = Run(Path(ancestor)).best_path if Path(ancestor).is_dir() else Path(ancestor)
        candidates = [ancestor_path, *run.directory.resolve().parent.glob("*/best.pt")]
        if found := _find_file(candidates, record.settings["init_from"]):
            seen += read_seen_images(found, data, output_root).items()
        else:
            log.warning("%s started from %s, whose training images are unknown.", path, ancestor)
    return _merge_splits(seen)


def apply_seen_splits(data: PreparedDataset, runs: Sequence[Run]) -> PreparedDataset:
    """Split `data` by what `runs` have seen. Only patients that none has seen are test patients."""
    matches = []
    for run in runs:
        seen = read_seen_images(run.best_path, data, run.directory.parent)
        matches.append((seen, _match_stored_patients(data, run, seen)))
    first_patients = matches[0][1]
    cases = [replace(c, patient=first_patients.get(c.name, c.patient)) for c in data.cases]
    patient_splits = []
    for run, (seen, stored_patients) in zip(runs, matches, strict=True):
        stored_splits = run.require_record().get_split_names()
        for case in cases:
            patient_splits.append((case.patient, seen.get(_get_digest(data, case), "test")))
            if case.name in stored_patients:
                patient_splits.append((case.patient, stored_splits[stored_patients[case.name]]))
    split_names = _merge_splits(patient_splits)
    return PreparedDataset(cases, Split.from_names(sorted(split_names), split_names), data.cache)


def _match_stored_patients(data: PreparedDataset, run: Run, seen: SeenImages) -> dict[str, str]:
    """The run's patient for each case whose name can be trusted to denote that patient.

    If any name of a training or validation case now holds another image, names are not unique
    across the data sets, and only the patients with a matching image are trusted.
    """
    record = run.require_record()
    stored_splits = record.get_split_names()
    patients, confirmed_patients, reused_count = {}, set(), 0
    for case in data.cases:
        patient, digest = record.data.get_patient(case.name), _get_digest(data, case)
        if patient not in stored_splits:
            if case.patient in stored_splits:  # a further scan of one of the run's patients
                patients[case.name] = case.patient
            continue
        patients[case.name] = patient
        if stored_splits[patient] == "test" or not digest:
            continue
        if seen.get(digest) in ("train", stored_splits[patient]):
            confirmed_patients.add(patient)
        else:
            reused_count += 1
    if not reused_count:
        return patients
    log.info(
        "%d cases are named as ones that %s has seen, but differ.", reused_count, run.directory
    )
    return {name: patient for name, patient in patients.items() if patient in confirmed_patients}


def _get_digest(data: PreparedDataset, case: Case) -> str:
    return data.cache.entries[case.name].image_digest


def _select_seen_images(data: PreparedDataset, split_names: Mapping[str, str]) -> SeenImages:
    pairs = ((_get_digest(data, c), split_names.get(c.patient, "test")) for c in data.cases)
    return _merge_splits(pair for pair in pairs if pair[0] and pair[1] != "test")


def _merge_splits(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Give each key the first of its splits in the order train, validation, test."""
    return dict(sorted(pairs, key=lambda pair: Split._fields.index(pair[1]), reverse=True))


def _find_source_run(path: Path, output_root: Path) -> Run | None:
    run = Run(path.parent)
    if path not in (run.best_path, run.last_path) or not run.record_path.exists():
        size = path.stat().st_size
        records = output_root.glob(f"*/{run.record_path.name}")
        candidates = (Run(record_path.parent).best_path for record_path in records)
        same_size = (c for c in candidates if c.is_file() and c.stat().st_size == size)
        original = _find_file(same_size, compute_file_digest(path))
        return Run(original.parent) if original else None
    return run


def _find_file(candidates: Iterable[Path], digest_prefix: str) -> Path | None:
    files = filter(Path.is_file, candidates)
    return next((p for p in files if compute_file_digest(p).startswith(digest_prefix)), None)
