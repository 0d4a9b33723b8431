import subprocess
import sys

from convformer.data.cache_directory import open_version

READER_PROGRAM = """
import sys
from pathlib import Path
from convformer.data.cache_directory import open_version
with open_version(Path(sys.argv[1]), "old"):
    pass
print("opened", flush=True)
sys.stdin.read()
"""


def test_outdated_version_is_deleted_only_after_its_reader_has_ended(tmp_path):
    command = [sys.executable, "-c", READER_PROGRAM, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline().strip() == b"opened"
        with open_version(tmp_path, "new"):
            pass
        assert (tmp_path / "old").exists()
        reader.kill()
    with open_version(tmp_path, "new"):
        pass
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["new"]
