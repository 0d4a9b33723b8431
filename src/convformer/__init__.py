"""ConvFormer (MICCAI 2023): plug-and-play modules, and trained models through `load`."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
