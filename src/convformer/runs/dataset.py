"""Loading the data of a stored run, or other data as that run would read it."""

from dataclasses import replace
from pathlib import Path

from convformer.config.components import DatasetConfig
from convformer.data.assignment import apply_layout
from convformer.data.cache import Cache
from convformer.data.case import DiscoveryResult
from convformer.data.datasets.acdc import has_official_test
from convformer.data.labels import Classes
from convformer.data.names import normalize_name
from convformer.data.prepare import PreparedDataset, cache_cases, find_cases
from convformer.data.preprocess import Preprocessing
from convformer.data.splits import Split
from convformer.errors import InputError
from convformer.runs.directory import Run


def load_run_dataset(run: Run, require_unchanged: bool = True) -> PreparedDataset:
    """Load the data that a run was trained on, with its stored patients and split.

    Raises:
        InputError: If `run` is not a run, if its data is unreadable, or if `require_unchanged` and
            the data has changed.
    """
    config, record = _read_dataset_config(run), run.require_record()
    dataset, (cases, problems) = find_cases(config)
    split_names = record.get_split_names()
    cases = [replace(case, patient=record.data.get_patient(case.name)) for case in cases]
    cases = [case for case in cases if case.patient in split_names]
    cache = _open_cache(run, config, DiscoveryResult(cases, problems), dataset.classes)
    patients = sorted({case.patient for case in cases})
    data = PreparedDataset(cases, Split.from_names(patients, split_names), cache)
    if require_unchanged and data.fingerprint != record.data.fingerprint:
        raise InputError(
            f"The data in {config.root} has changed since {run.directory} was trained. Restore "
            "it, or score the current data with `convformer evaluate --root`."
        )
    return data


def load_other_dataset(run: Run, root: Path) -> PreparedDataset:
    """Load all data under `root`, in the layout and with the classes of `run`, as test patients.

    Raises:
        InputError: If `run` is not a run, or the data is invalid.
    """
    config = _read_dataset_config(run).model_copy(update={"root": str(root)})
    if not root.exists():
        raise InputError(f"--root {root} does not exist. Check the path.")
    if config.name in ("acdc", "phantom"):
        is_testing_directory = normalize_name(root.resolve().name) == "testing"
        official_test = has_official_test(root) and not is_testing_directory
        config = config.model_copy(update={"official_test": official_test})
    cases, problems = find_cases(config)[1]
    if problems and config.name == "folder":  # other data need not follow the run's naming
        config = config.model_copy(update={"patient_pattern": None})
        cases, problems = find_cases(config)[1]
    cases = apply_layout(config, cases).cases
    classes = run.require_record().data.classes
    cache = _open_cache(run, config, DiscoveryResult(cases, problems), classes)
    return PreparedDataset(cases, Split([], [], sorted({case.patient for case in cases})), cache)


def _read_dataset_config(run: Run) -> DatasetConfig:
    stored_config = run.read_config()
    config = DatasetConfig.model_validate(stored_config["dataset"])
    root, stored_output_root = Path(config.root), stored_config["output_root"]
    if config.name == "phantom" and root.is_relative_to(stored_output_root):
        # Generated data moves with the runs.
        root = run.directory.resolve().parent / root.relative_to(stored_output_root)
    return config.model_copy(update={"root": str(root)})


def _open_cache(
    run: Run, config: DatasetConfig, discovered: DiscoveryResult, classes: Classes | None
) -> Cache:
    preprocessing = Preprocessing(**run.require_record().data.preprocessing or {})
    return cache_cases(config, preprocessing, run.directory.resolve().parent, discovered, classes)
