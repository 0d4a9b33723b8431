import copy
from itertools import count

import pytest
from helpers import run_cli

from convformer.runs.directory import Run
from convformer.runs.identity import compute_run_name
from convformer.runs.scores import Score, write_scores
from convformer.runtime.files import read_csv

SETTINGS = {
    "dataset": {"name": "folder", "split_seed": 0},
    "backbone": {"name": "setr", "depth": 4},
    "fix": {"name": "convformer", "alpha": 0.4},
    "scale": {"name": "compact", "image_size": 128},
    "recipe": {"name": "short"},
    "trainer": {
        "epochs": 15,
        "batch_size": 8,
        "learning_rate": 0.002,
        "schedule": "one_cycle",
        "weight_decay": 0,
    },
    "augmentation": {
        "probability": 0.5,
        "gamma": [1, 2.4],
        "rotation_degrees": 30,
        "zoom": [1, 1.3],
        "contrast": [0.8, 2],
    },
    "seed": 0,
}
TEST_PATIENTS = [f"p{index}" for index in range(10)]


def create_scores(patients, dice, **fields):
    """One case of one class for each patient. Their offsets from `dice` have a mean of 0."""
    offsets = [0.002 * (index - (len(patients) - 1) / 2) for index in range(len(patients))]
    return [
        Score(patient, patient, 1, "lesion", dice + offset, 8, 4, 1, "mm", 12, "")._replace(
            **fields
        )
        for patient, offset in zip(patients, offsets, strict=True)
    ]


@pytest.fixture
def store_run(tmp_path):
    """Return a function that stores a run under `tmp_path / "runs"`, without training it.

    `section__key=value` replaces a setting, `fields` replaces fields of the record, and `data`
    replaces fields of its data record. `dice` is a mean, or a list of score rows.
    """
    numbers = count()

    def store(
        dice=0.8,
        validation_dice=None,
        patients=TEST_PATIENTS,
        name=None,
        fields=(),
        data=(),
        **changes,
    ):
        settings = copy.deepcopy(SETTINGS)
        for path, value in changes.items():
            section, _, key = path.rpartition("__")
            (settings.setdefault(section, {}) if section else settings)[key] = value
        record = {
            "status": "finished",
            "settings": settings,
            "data": {"fingerprint": "0123456789", "classes": {1: "lesion"}} | dict(data),
            "split": {"train": ["t0", "t1"], "validation": ["v0", "v1"], "test": list(patients)},
        } | dict(fields)
        name = name or f"{compute_run_name(settings)}_{next(numbers):06d}"
        run = Run(tmp_path / "runs" / name)
        run.update_record(**record)
        if record["status"] == "finished":
            write_scores(
                run.scores_path, dice if isinstance(dice, list) else create_scores(patients, dice)
            )
        if validation_dice is not None:
            scores = create_scores(record["split"]["validation"], validation_dice)
            write_scores(run.validation_scores_path, scores)
        return run

    return store


@pytest.fixture
def report_directory(tmp_path):
    return tmp_path / "runs/report"


@pytest.fixture
def generate_table(report_directory):
    """Return a function that reports the stored runs and returns the CSV rows of one kind."""

    def generate(kind, *arguments):
        assert run_cli("report", report_directory.parent, "--tables-only", *arguments) == 0
        return read_csv(report_directory / f"{kind}.csv")

    return generate
