import pytest

from convformer.data.names import walk_files


@pytest.mark.parametrize(
    ("enter_once", "expected"), [(False, ["a/file", "alias/file"]), (True, ["a/file"])]
)
def test_walk_files_skips_symbolic_link_loops(tmp_path, enter_once, expected):
    root = tmp_path / "root"
    (root / "a").mkdir(parents=True)
    (root / "a/file").touch()
    (tmp_path / "outside").touch()
    for name, target in {"a/self": ".", "a/up": "..", "a/top": "../..", "alias": "a"}.items():
        (root / name).symlink_to(target)
    paths = walk_files(root, enter_once=enter_once)
    assert [path.relative_to(root).as_posix() for path in paths] == expected
