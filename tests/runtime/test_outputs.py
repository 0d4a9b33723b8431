import json
import shutil
import threading

import pytest

from convformer.errors import InputError
from convformer.runtime.files import (
    remove_temporary_files,
    write_atomically,
    write_json,
    write_text,
)
from convformer.runtime.outputs import list_generated_files, stage_outputs


def publish_texts(directory, texts, planned=()):
    with stage_outputs(directory, planned) as staging_directory:
        for name, text in texts.items():
            write_text(staging_directory / name, text)


def read_texts(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in directory.rglob("*")
        if path.is_file() and ".convformer" not in path.parts
    }


def test_staging_removes_only_unedited_files_of_superseded_group(tmp_path):
    (tmp_path / "notes").write_text("user")
    publish_texts(tmp_path, {"a": "1", "figures/b": "1", "edited": "1"})
    publish_texts(tmp_path, {"other command": "1"})
    (tmp_path / "edited").write_text("user")
    publish_texts(tmp_path, {"a": "2"})
    assert read_texts(tmp_path) == {
        "a": "2",
        "edited": "user",
        "notes": "user",
        "other command": "1",
    }
    assert not (tmp_path / "figures").exists()
    assert {path.name for path in list_generated_files(tmp_path)} == {
        "a",
        "edited",
        "other command",
    }


@pytest.mark.parametrize(
    ("user_file", "target", "cause"),
    [("b", "b", "b was edited"), ("c", "c", "c exists"), ("c", "c/d", "c is not a directory")],
)
def test_conflict_replaces_nothing(tmp_path, user_file, target, cause):
    publish_texts(tmp_path, {"a": "1", "b": "1"})
    (tmp_path / user_file).write_text("user")
    expected = read_texts(tmp_path)
    with pytest.raises(InputError, match=cause):
        publish_texts(tmp_path, {"a": "2", target: "2"})
    with pytest.raises(InputError, match=cause), stage_outputs(tmp_path, [target]):
        pytest.fail("planned names must be checked on entry")
    assert read_texts(tmp_path) == expected


def test_exception_in_block_publishes_nothing(tmp_path):
    with pytest.raises(KeyError), stage_outputs(tmp_path) as staging_directory:
        (staging_directory / "a").write_text("1")
        raise KeyError
    assert not list(tmp_path.rglob("a"))


def test_copied_directory_remains_replaceable(tmp_path):
    publish_texts(tmp_path / "first", {"a": "1"})
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    publish_texts(tmp_path / "copy", {"a": "2"})
    assert read_texts(tmp_path) == {"first/a": "1", "copy/a": "2"}


def test_interrupted_publication_leaves_every_file_replaceable(tmp_path, monkeypatch):
    publish_texts(tmp_path, {"a": "1", "b": "1"})
    move_file = shutil.move

    def move_only_first_file(source, target):
        if target.name != "a":
            raise KeyboardInterrupt
        move_file(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_only_first_file)
        publish_texts(tmp_path, {"a": "2", "b": "2"})
    with (tmp_path / ".convformer/manifest.jsonl").open("a") as file:
        file.write('{"a": ["12')  # an interrupted append
    assert read_texts(tmp_path) == {"a": "2", "b": "1"}
    for text in "34":
        publish_texts(tmp_path, {"a": text, "b": text})
    assert read_texts(tmp_path) == {"a": "4", "b": "4"}


def test_second_writer_waits_for_lock(tmp_path):
    thread = threading.Thread(target=publish_texts, args=(tmp_path, {"a": "second"}))
    with stage_outputs(tmp_path) as staging_directory:
        thread.start()
        thread.join(0.1)
        assert thread.is_alive()
        (staging_directory / "a").write_text("first")
    thread.join()
    assert read_texts(tmp_path) == {"a": "second"}


def test_manifest_cannot_list_files_outside_directory(tmp_path):
    write_text(tmp_path / "out/.convformer/manifest.jsonl", json.dumps({"../a": []}))
    assert list_generated_files(tmp_path / "out") == set()


def test_sources_json_lists_files_of_earlier_version(tmp_path):
    for name in ("a.png", "overlays/a.png", "scan.png"):
        write_text(tmp_path / name, "")
    write_json(tmp_path / "sources.json", {"scan": "hospital A"})
    assert list_generated_files(tmp_path) == set()
    write_json(tmp_path / "sources.json", {"a": str(tmp_path / "a.jpg")})
    expected = {tmp_path / name for name in ("a.png", "overlays/a.png", "sources.json")}
    assert list_generated_files(tmp_path) == expected
    with pytest.raises(InputError, match="earlier version"):
        publish_texts(tmp_path, {"a.png": "new"})


def test_overlapping_atomic_writes_use_separate_files(tmp_path):
    path = tmp_path / ("n" * 248 + ".nii.gz")  # the longest valid name
    with write_atomically(path) as first_path:
        first_path.write_text("first")
        write_text(path, "second")
        assert first_path.name.endswith(".nii.gz")
    assert read_texts(tmp_path) == {path.name: "first"}


def test_remove_temporary_files_keeps_other_files(tmp_path):
    write_text(tmp_path / "last.pt", "complete")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "last.pt") as temporary_path:
        raise KeyboardInterrupt
    temporary_path.write_text("left by a killed process")
    remove_temporary_files(tmp_path)
    assert read_texts(tmp_path) == {"last.pt": "complete"}
