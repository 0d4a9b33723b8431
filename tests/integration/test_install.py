"""The installed package: its wheel, plugins, `bench` and network use."""

import contextlib
import json
import re
import shutil
import zipfile

import hatchling.build
import pytest
from helpers import REPOSITORY, create_overrides, run_cli, run_python, write_raster_dataset

import convformer
from convformer.reporting.results.discovery import find_runs


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The extracted wheel, for PYTHONPATH."""
    directory = tmp_path_factory.mktemp("wheel")
    with contextlib.chdir(REPOSITORY):
        wheel_name = hatchling.build.build_wheel(str(directory))
    with zipfile.ZipFile(directory / wheel_name) as wheel:
        wheel.extractall(directory / "site")
    return directory / "site"


def test_wheel_runs_every_python_example_outside_checkout(
    wheel_directory, trained_run, phantom, tmp_path
):
    shutil.copy(trained_run.best_path, tmp_path / "best.pt")
    assert run_cli("export", trained_run.best_path, "--out", tmp_path / "model.onnx") == 0
    (tmp_path / "new_scans").mkdir()
    for directory in (tmp_path, tmp_path / "new_scans"):
        shutil.copy(min(phantom.rglob("*frame01.nii.gz")), directory / "scan.nii.gz")
    guide = (REPOSITORY / "docs" / "library.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    for index, example in enumerate(examples):
        (tmp_path / f"example_{index}.py").write_text(example)
    code = f"""if True:
        import runpy, convformer
        for index in range({len(examples)}):
            runpy.run_path(f"example_{{index}}.py")
        print(convformer.__file__)
    """
    output = run_python("-c", code, cwd=tmp_path, env={"PYTHONPATH": str(wheel_directory)})
    assert str(wheel_directory) in output
    assert list(tmp_path.glob("masks/*.nii.gz"))
    assert [name for name in convformer.__all__ if name[0] != "_" and name not in guide] == []


def test_wheel_runs_documented_plugins_outside_checkout(wheel_directory, tmp_path):
    home = tmp_path / "home"
    guide = (REPOSITORY / "docs" / "library.md").read_text()
    for text, name in re.findall(r"```\w+\n(# (my_\S+)\n.*?)```", guide, re.DOTALL):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    cells = home / "data" / "cells"
    write_raster_dataset(cells, cells, [f"dish{n}" for n in range(5)], "_mask", ".jpg")

    environment = {"PYTHONPATH": str(wheel_directory), "CONVFORMER_PLUGINS": "my_parts.py"}
    options = {"cwd": home, "env": environment}
    parts = ["backbone=shallow", "fix=sharp", "dataset=cells", "loss=smoothed"]
    parts += ["scale=tiny", "trainer.epochs=1"]
    run_python("-m", "convformer", "train", "--config-dir", "my_configs", *parts, **options)
    (run,) = find_runs(home / "outputs")
    arguments = (run.best_path, "--input", cells, "--out", "masks")
    run_python("-m", "convformer", "predict", *arguments, cwd=home, env=environment)
    assert len(list(home.glob("masks/*.png"))) == 5


def test_bench_ends_with_json_line(capsys):
    assert run_cli("bench", "scale=tiny", "fix=none", "bench.steps=1") == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert min(result[key] for key in ("train_step_s", "infer_step_s", "peak_memory_gb")) > 0


@pytest.mark.parametrize("command", ["evaluate", "report", "export"])
def test_error_names_directory_that_is_not_a_run(tmp_path, capsys, command):
    assert run_cli(command, tmp_path, "--out", tmp_path / "a.onnx") == 1
    assert str(tmp_path) in capsys.readouterr().err


def test_training_opens_no_socket(phantom, tmp_path):
    code = """if True:
        import os, sys
        def guard(event, _):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
                os._exit(3)
        sys.addaudithook(guard)
        from convformer.cli.main import main
        sys.exit(main(sys.argv[1:]))
    """
    overrides = create_overrides("phantom", phantom, tmp_path, "backbone=fatnet")
    assert "Test scores" in run_python(
        "-c", code, "train", *overrides, env={"NO_ALBUMENTATIONS_UPDATE": "0"}
    )
