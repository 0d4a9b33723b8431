"""Any convolutional network of timm as a U-Net's encoder, with its own input normalization."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from typing_extensions import override

from convformer.errors import InputError, summarize_exception
from convformer.models.layers import Conv, expand_grayscale


class TimmEncoder(nn.Module):
    """Maps images (B, 1 or 3, H, W) in [0, 1] to the network's last `len(widths) + 1` feature maps.

    Args:
        name: A model name in timm. Its pretrained tag selects the input's mean and deviation.
        widths: The channels to which each map but the last is projected, finest first.

    Attributes:
        strides: The total stride of each returned map.
        out_channels: The channels of the last map.

    Raises:
        InputError: If timm has no such model, or if its maps are too few or do not halve in size.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, widths: list[int]) -> None:
        super().__init__()
        self.name, self._level_count = name, len(widths) + 1
        try:
            network: Any = timm.create_model(name, features_only=True)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"backbone.timm_encoder={name} must be a model of timm with feature maps: "
                f"{summarize_exception(error)}"
            ) from error
        self.network: nn.Module = network
        levels = network.feature_info.get_dicts()[-self._level_count :]
        self.strides = [level["reduction"] for level in levels]
        if self.strides != [self.strides[0] * 2**index for index in range(self._level_count)]:
            raise InputError(
                f"backbone.widths={widths} needs {self._level_count} feature maps that halve in "
                f"size, but those of backbone.timm_encoder={name} have strides {self.strides}."
            )
        *skip_channels, self.out_channels = (level["num_chs"] for level in levels)
        self.projections = nn.ModuleList(
            Conv(*pair, kernel=1) for pair in zip(skip_channels, widths, strict=True)
        )
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(network.pretrained_cfg[key])[:, None, None])

    @override
    def forward(self, image: Tensor) -> list[Tensor]:
        normalized = (expand_grayscale(image) - self.mean) / self.std
        *skips, last = self.network(normalized)[-self._level_count :]
        return [*(layer(x) for layer, x in zip(self.projections, skips, strict=True)), last]

    def load_pretrained(self, source: str) -> None:
        """Load the network's weights from a file, or else from the timm model named `source`.

        Raises:
            InputError: If the weights cannot be downloaded or read, or do not match the network.
        """
        name, options = source, dict[str, Any]()
        try:
            if Path(source).is_file():
                name, options = self.name, {"pretrained_cfg_overlay": {"file": source}}
                timm.create_model(name, True, **options)  # `features_only` ignores missing keys
            network = timm.create_model(name, True, features_only=True, **options)
            self.network.load_state_dict(network.state_dict())
        except Exception as error:  # the hub client, pickle and torch raise unrelated types
            raise InputError(
                f"Cannot load the pretrained weights {source}: {summarize_exception(error)}\n"
                f"Set backbone.pretrained to a local file with the weights of {self.name}, "
                "or backbone.timm_encoder to null."
            ) from error
