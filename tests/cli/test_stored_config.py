import pytest
import yaml
from helpers import compose_config, run_cli


def compose_from_config(capsys, path, *overrides):
    with pytest.raises(SystemExit, match="0"):
        run_cli("train", "--from-config", path, *overrides, "--cfg", "job")
    return yaml.safe_load(capsys.readouterr().out)


def write_config(directory, *overrides):
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(compose_config(*overrides).to_dict()))
    return path


@pytest.mark.parametrize(
    "overrides",
    [
        ["experiment=laptop", "loss=tversky", "trainer.learning_rate=1e-5", "tag=${x} 'y'"],
        ["dataset=folder", "dataset.classes={1:'a b',5:c}", r"dataset.patient_pattern=^(\d+)\\"],
    ],
)
def test_stored_config_is_reproduced(tmp_path, capsys, overrides):
    path = write_config(tmp_path, *overrides)
    assert compose_from_config(capsys, path) == yaml.safe_load(path.read_text())


def test_overrides_extend_the_original_command(tmp_path, capsys):
    original = ["dataset=phantom", "dataset.patients=6", "scale=tiny", "fix.alpha=0.2", "seed=3"]
    write_config(tmp_path, *original)
    further = ["fix=layerscale", "recipe=best", "seed=4", "output_root=elsewhere"]
    expected = compose_config(*original[:3], *further).to_dict()
    assert compose_from_config(capsys, tmp_path, *further) == expected


@pytest.mark.parametrize("text", ["seed: [", "- 1", "seed: 1"])
def test_other_file_is_refused(tmp_path, capsys, text):
    (tmp_path / "other.yaml").write_text(text)
    assert run_cli("train", "--from-config", tmp_path / "other.yaml") == 1
    assert "other.yaml" in capsys.readouterr().err
