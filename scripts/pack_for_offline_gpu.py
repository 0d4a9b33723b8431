"""Pack wheels and ACDC, losslessly and in under 64 MiB, for a GPU machine without a network.

    python scripts/pack_for_offline_gpu.py pack data/acdc outputs/pack

The target machine must have Python 3.12 with torch, timm, SciPy, OpenCV, Pillow, Matplotlib,
TensorBoard, tabulate, lazy-loader and pytest. Copy the checkout and the pack to it, then run:

    pip install --no-index --no-deps outputs/pack/wheels/*.whl
    python scripts/pack_for_offline_gpu.py unpack outputs/pack data/acdc
    scripts/gpu.sh data/acdc
"""

import argparse
import gzip
import io
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

PURE_WHEELS = [
    *("hydra-core<1.4", "omegaconf<2.4", "antlr4-python3-runtime==4.9.3", "nibabel", "medpy"),
    *("albumentations==2.0.8", "albucore==0.0.24"),
    *("pydantic==2.11.7", "annotated-types", "typing-inspection"),
]
BINARY_WHEELS = ["pydantic-core==2.33.2", "simsimd<7", "stringzilla<4"]


def encode_volume(path: Path) -> bytes:
    """Encode a `.nii.gz` file as an `.npz` archive.

    The archive holds the raw header, the sorted distinct voxel values, and one lossless JPEG 2000
    image of each voxel's rank among those values.

    Raises:
        ValueError: If the ranks do not fit in 16 bits.
    """
    proxy = nib.load(path).dataobj
    values, ranks = np.unique(proxy.get_unscaled().T, return_inverse=True)
    if len(values) > 2**16:
        raise ValueError(f"{path} has {len(values)} distinct values, above the limit of {2**16}.")
    image, archive = io.BytesIO(), io.BytesIO()
    Image.fromarray(ranks.reshape(-1, proxy.shape[0]).astype(np.uint16)).save(image, "JPEG2000")
    header = gzip.decompress(path.read_bytes())[: proxy.offset]
    np.savez(
        archive,
        values=values,
        header=np.frombuffer(header, np.uint8),
        picture=np.frombuffer(image.getvalue(), np.uint8),
    )
    return archive.getvalue()


def decode_volume(path: Path) -> None:
    """Replace an archive from `encode_volume` with the `.nii.gz` file that it encodes."""
    with np.load(path) as arrays:
        ranks = np.asarray(Image.open(io.BytesIO(arrays["picture"])))
        contents = arrays["header"].tobytes() + arrays["values"][ranks].tobytes()
    path.with_suffix("").write_bytes(gzip.compress(contents, 1))
    path.unlink()


def pack_dataset(dataset_root: Path, pack_directory: Path) -> None:
    """Write ACDC's frames, masks and `Info.cfg` files to `acdc.zip` in `pack_directory`."""
    pack_directory.mkdir(parents=True, exist_ok=True)
    paths = sorted(dataset_root.rglob("*_frame*.nii.gz"))
    with (
        zipfile.ZipFile(pack_directory / "acdc.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        ProcessPoolExecutor() as executor,
    ):
        for path, contents in zip(paths, executor.map(encode_volume, paths), strict=True):
            archive.writestr(f"{path.relative_to(dataset_root)}.npz", contents)
        for path in dataset_root.rglob("Info.cfg"):
            archive.write(path, path.relative_to(dataset_root))


def unpack_dataset(pack_directory: Path, dataset_root: Path) -> None:
    """Restore the files of `pack_dataset` under `dataset_root`."""
    with zipfile.ZipFile(pack_directory / "acdc.zip") as archive, ProcessPoolExecutor() as executor:
        archive.extractall(dataset_root)
        list(executor.map(decode_volume, dataset_root.rglob("*.nii.gz.npz")))


def fetch_wheels(directory: Path) -> None:
    """Build or download the listed wheels into `directory`, for Python 3.12 on x86-64 Linux."""
    pip, options = [sys.executable, "-m", "pip"], ["--quiet", "--no-deps"]
    subprocess.run([*pip, "wheel", *options, "--wheel-dir", directory, *PURE_WHEELS], check=True)
    options += ["--python-version=3.12", "--platform=manylinux2014_x86_64"]
    subprocess.run([*pip, "download", *options, "--dest", directory, *BINARY_WHEELS], check=True)
    for wheel_path in directory.glob("nibabel-*.whl"):  # test data makes up most of its size
        original_wheel = zipfile.ZipFile(io.BytesIO(wheel_path.read_bytes()))
        with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as stripped_wheel:
            for name in original_wheel.namelist():
                if "/tests/" not in name:
                    stripped_wheel.writestr(name, original_wheel.read(name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["pack", "unpack"])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "pack":
        pack_dataset(arguments.source, arguments.out)
        fetch_wheels(arguments.out / "wheels")
    else:
        unpack_dataset(arguments.source, arguments.out)
