"""Backbones, fixes, data sets and losses by name. Configs and checkpoints hold only these names."""

import ast
import hashlib
import inspect
import os
import runpy
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar

from convformer.errors import InputError, suggest_nearest

Kind = Literal["backbone", "fix", "dataset", "loss"]
Factory = TypeVar("Factory")


@dataclass(frozen=True)
class _Component:
    factory: Any  # or its import path, for a built-in component
    display_name: str
    uses_attention: bool = True
    source_paths: tuple[Path, ...] = ()


_BACKBONES, _FIXES = "convformer.models.backbones", "convformer.models.fixes"
_DATASETS, _LOSSES = "convformer.data.datasets", "convformer.training.losses"

# Built-in components are imported on first use, so that planning does not import torch.
_BUILT_IN: dict[Kind, dict[str, _Component]] = {
    "backbone": {
        "setr": _Component(f"{_BACKBONES}.setr:Setr", "SETR"),
        "transunet": _Component(f"{_BACKBONES}.transunet:TransUnet", "TransUNet"),
        "transfuse": _Component(f"{_BACKBONES}.transfuse:TransFuse", "TransFuse"),
        "fatnet": _Component(f"{_BACKBONES}.fatnet:FatNet", "FAT-Net"),
        "patcher": _Component(f"{_BACKBONES}.patcher:Patcher", "Patcher"),
        "hourglass": _Component(f"{_BACKBONES}.hourglass:Hourglass", "Hourglass"),
        "unet": _Component(f"{_BACKBONES}.unet:Unet", "U-Net", uses_attention=False),
    },
    "fix": {
        "none": _Component("convformer.models.seam:Fix", ""),
        "reattention": _Component(f"{_FIXES}.reattention:ReattentionFix", "Re-attention"),
        "layerscale": _Component(f"{_FIXES}.layerscale:LayerScaleFix", "LayerScale"),
        "refiner": _Component(f"{_FIXES}.refiner:RefinerFix", "Refiner"),
        "convformer": _Component(f"{_FIXES}.convformer:ConvFormerFix", "ConvFormer"),
        "identity": _Component(f"{_FIXES}.identity:IdentityFix", "no blocks"),
    },
    "dataset": {
        "acdc": _Component(f"{_DATASETS}.acdc:Acdc", "ACDC"),
        "isic": _Component(f"{_DATASETS}.isic:Isic", "ISIC"),
        "ich": _Component(f"{_DATASETS}.ich:Ich", "ICH"),
        "phantom": _Component(f"{_DATASETS}.phantom:Phantom", "Phantom"),
        "folder": _Component(f"{_DATASETS}.folder:Folder", "folder"),
    },
    "loss": {
        "dice_cross_entropy": _Component(f"{_LOSSES}:DiceCrossEntropyLoss", "cross-entropy + Dice"),
        "focal": _Component(f"{_LOSSES}:FocalLoss", "focal"),
        "tversky": _Component(f"{_LOSSES}:TverskyLoss", "Tversky"),
    },
}
_plugins: dict[tuple[Kind, str], _Component] = {}


def register(kind: Kind, name: str) -> Callable[[Factory], Factory]:
    """Return a class decorator that makes the class available to configs.

    Args:
        kind: "backbone", "fix", "dataset" or "loss".
        name: The value of `<kind>.name` that selects the class. The section's other keys become
            its keyword arguments.
    """
    source_path = Path(inspect.stack(0)[1].filename).absolute()

    def add_component(factory: Factory) -> Factory:
        _plugins[kind, name] = _Component(factory, name, source_paths=(source_path,))
        return factory

    return add_component


def load_component(kind: Kind, name: str) -> Any:
    """Return the class that is registered under `name`.

    Raises:
        InputError: If there is none.
    """
    if is_plugin(kind, name):
        return _plugins[kind, name].factory
    return resolve_name(_BUILT_IN[kind][name].factory)


def is_plugin(kind: Kind, name: str) -> bool:
    """Whether `name` is a user's component rather than a built-in one.

    Raises:
        InputError: If it is neither.
    """
    plugin_names = list_plugin_names(kind)
    if name not in (names := [*_BUILT_IN[kind], *plugin_names]):
        raise InputError(
            f"There is no {kind} named {name!r}.{suggest_nearest(name, names)} Choose from "
            f"{', '.join(names)}, or set CONVFORMER_PLUGINS to the file that registers it."
        )
    return name in plugin_names


def list_plugin_names(kind: Kind) -> list[str]:
    """The user's components, including those of the files in `CONVFORMER_PLUGINS`."""
    for path in filter(None, os.environ.get("CONVFORMER_PLUGINS", "").split(os.pathsep)):
        _run_plugin_file(Path(path).absolute())
    return [name for plugin_kind, name in _plugins if plugin_kind == kind]


def list_built_in_names(kind: Kind) -> list[str]:
    """The built-in components, in the order of the paper's tables."""
    return list(_BUILT_IN[kind])


def get_display_name(kind: Kind, name: str) -> str:
    """The name in tables: empty for `fix=none`, and `name` itself for a plugin."""
    return _BUILT_IN[kind][name].display_name if name in _BUILT_IN[kind] else name


def uses_attention(backbone_name: str) -> bool:
    """False for a built-in backbone that ignores its fix."""
    component = _BUILT_IN["backbone"].get(backbone_name)
    return component is None or component.uses_attention


def compute_source_digest(kind: Kind, name: str) -> str | None:
    """A hash of a plugin's code, without its comments and layout; None if it has no source file."""
    paths = _plugins[kind, name].source_paths if is_plugin(kind, name) else ()
    sources = {ast.unparse(ast.parse(path.read_bytes())) for path in paths if path.is_file()}
    return hashlib.sha256("\n".join(sorted(sources)).encode()).hexdigest()[:16] if sources else None


@cache
def _run_plugin_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"CONVFORMER_PLUGINS names {path}, which is not a file.")
    earlier_plugins, earlier_modules = dict(_plugins), set(sys.modules)
    runpy.run_path(str(path))
    imported = [module for name, module in sys.modules.items() if name not in earlier_modules]
    paths = (path, *filter(None, map(_get_user_source_path, imported)))
    for key, component in _plugins.items():
        if component is not earlier_plugins.get(key):
            _plugins[key] = replace(component, source_paths=paths)


def _get_user_source_path(module: object) -> Path | None:
    """The module's source file, unless it is Python's, an installed library's or this package's."""
    path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    roots = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_library = is_installed or any(map(path.is_relative_to, roots))
    return path if path.suffix == ".py" and path.is_absolute() and not is_library else None
