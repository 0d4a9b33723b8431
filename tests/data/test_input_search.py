import json
from pathlib import Path

import pytest

from convformer import InputError
from convformer.data.input_search import InputSearch
from convformer.runtime.outputs import stage_outputs


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_scan_names(directory, output_directory=None):
    paths = InputSearch(output_directory).list_scan_files(directory)
    return [path.relative_to(directory).as_posix() for path in paths]


@pytest.mark.parametrize("output_name", [".", "first", "nested/first"])
def test_generated_files_are_skipped_even_if_edited(tmp_path, output_name):
    create_files(tmp_path, "a.jpg", "more/b.png")
    output_directory = tmp_path / output_name
    with stage_outputs(output_directory) as staging_directory:
        create_files(staging_directory, "a.png", "overlays/a.png")
    (output_directory / "a.png").write_text("corrected")
    (tmp_path / "more/link.png").symlink_to(output_directory / "a.png")
    assert (
        list_scan_names(tmp_path) == list_scan_names(tmp_path, tmp_path) == ["a.jpg", "more/b.png"]
    )
    with pytest.raises(InputError, match="only masks and outputs"):
        list_scan_names(output_directory / "overlays")


def test_outputs_without_manifest_are_skipped(tmp_path):
    outputs = [
        *("masks/a.nii.gz", "masks/overlays/a.png", "outputs/checks/acdc_0123abcd.png"),
        *("outputs/run/run.json", "outputs/run/predictions/a.png", "outputs/report/figures/a.png"),
    ]
    scans = ["checks/a.png", "figures/a.png", "predictions/a.png"]
    create_files(tmp_path, *outputs, *scans, "index.html")
    (tmp_path / "masks/sources.json").write_text(json.dumps({"a": str(tmp_path / "a.nii")}))
    (tmp_path / "outputs/report/index.html").write_text("<title>convformer report</title>")
    assert list_scan_names(tmp_path) == scans


def test_masks_and_output_directory_are_skipped(tmp_path):
    create_files(tmp_path, "a.nii", "a_gt.nii", "b_seg.nii", "Segmentation.seg.nrrd", "out/c.nii")
    assert list_scan_names(tmp_path, tmp_path / "out") == ["a.nii", "b_seg.nii"]


def test_symbolic_link_loops_end(tmp_path):
    create_files(tmp_path, "outside.png", "scans/inner/a.png", "elsewhere/b.png")
    targets = {"back": "..", "top": "../..", "same": ".", "loop": "loop", "more": "../../elsewhere"}
    for name, target in targets.items():
        (tmp_path / "scans/inner" / name).symlink_to(target)
    assert list_scan_names(tmp_path / "scans") == ["inner/a.png", "inner/more/b.png"]


def test_resolved_path_has_stored_letter_case(tmp_path, monkeypatch):
    create_files(tmp_path, "Scans/A.png")
    monkeypatch.setattr(Path, "exists", lambda path: True)  # a case-insensitive file system
    assert InputSearch().resolve_path(tmp_path / "scans/a.PNG") == tmp_path / "Scans/A.png"
