"""The commands of docs/study.md, on phantoms and at the smallest scale."""

import glob
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import numpy as np
from helpers import REPOSITORY, load_nifti, run_cli, save_nifti
from nibabel import load as load_image

from convformer.data.datasets.phantom import write_phantom
from convformer.runs.scores import read_scores
from convformer.runtime.files import read_csv

SMALL_RUN = "scale=tiny trainer.epochs=1 trainer.epoch_steps=2 trainer.device=cpu recipe.tta=false"


def write_download(root, masks_directory):
    """Five training and two testing patients. The other tool's masks lack the RV."""
    write_phantom(root, patients=7, seed=0)
    for name in ("patient006", "patient007"):
        directory = Path(shutil.move(root / "training" / name, root / "testing" / name))
        for path in directory.glob("*_gt.nii.gz"):
            labels = load_nifti(path)
            mask_path = masks_directory / path.name.replace("_gt", "")
            save_nifti(mask_path, np.where(labels == 1, 0, labels), affine=load_image(path).affine)


def test_page_leads_from_tuning_to_a_tested_ensemble(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_download(Path("data/acdc"), Path("nnunet_masks"))
    page = (REPOSITORY / "docs/study.md").read_text()
    variables = dict(re.findall(r'^(\w+)="(.*)"$', page, re.MULTILINE))
    variables["MODEL"] += f" {SMALL_RUN}"
    for command in re.findall(r"^convformer (.*)$", page, re.MULTILINE):
        words = shlex.split(Template(command).substitute(variables))
        expanded = [x for word in words for x in (sorted(glob.glob(word)) or [word])]  # noqa: PTH207
        assert run_cli(*expanded) == 0, command
        if "score_test=false" in words:
            assert not list(Path("outputs").rglob("scores.csv"))

    assert len(read_csv(Path("outputs/tuning/table1.csv"))) == 2
    patients = {score.patient for score in read_scores(Path("outputs/study/ensemble/scores.csv"))}
    assert patients == {"patient006", "patient007"}
    rows = {row["Method"]: row for row in read_csv(Path("outputs/study/report/statistics.csv"))}
    assert float(rows["nnU-Net (external)"]["Dice"]) == 66.67
    expected_gain = float(rows["Ensemble (ensemble of 5)"]["Dice"]) - 66.67
    assert abs(float(rows["Ensemble (ensemble of 5)"]["Gain"]) - expected_gain) < 0.02
    assert 0 < float(rows["Ensemble (ensemble of 5)"]["p, patients"]) <= 1
