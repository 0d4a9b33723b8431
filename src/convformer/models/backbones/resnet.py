"""A ResNet of any width from timm's blocks, with torchvision's parameter names."""

from pathlib import Path

import timm
from timm.models.resnet import BasicBlock, Bottleneck, make_blocks
from torch import Tensor, nn

from convformer.errors import InputError, summarize_exception


class ResNet(nn.Module):
    """A ResNet's stem and stages. It has no `forward`: the backbone calls each part.

    Args:
        channels: Input channels.
        width: Channels of the stem and base width of the first stage. It doubles at each stage.
        blocks: Number of residual blocks in each stage.
        bottleneck: Whether to use bottleneck blocks, which output four times the base width.
    """

    def __init__(self, channels: int, width: int, blocks: list[int], bottleneck: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        block_types = (Bottleneck if bottleneck else BasicBlock,) * len(blocks)
        widths = tuple(width * 2**level for level in range(len(blocks)))
        stages, _ = make_blocks(block_types, widths, tuple(blocks), inplanes=width)
        for name, stage in stages:
            self.add_module(name, stage)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def apply_stem(self, image: Tensor) -> Tensor:
        """Map (B, channels, H, W) to (B, width, H / 2, W / 2), without max-pooling."""
        return self.bn1(self.conv1(image)).relu_()

    def get_stages(self) -> list[nn.Module]:
        """Return the stages in order. Each stage after the first halves the resolution."""
        return [stage for name, stage in self.named_children() if name.startswith("layer")]

    def load_pretrained(self, source: str) -> None:
        """Load pretrained weights, except those of the classifier.

        Args:
            source: The path of a state dict with torchvision's keys, or a timm model name.

        Raises:
            InputError: If the weights cannot be downloaded or read, or do not match this ResNet.
        """
        try:
            if Path(source).is_file():
                state_dict = timm.models.load_state_dict(source)
            else:
                state_dict = timm.create_model(source, pretrained=True).state_dict()
            self.load_state_dict(
                {key: value for key, value in state_dict.items() if not key.startswith("fc.")}
            )
        except Exception as error:  # the hub client, pickle and torch raise unrelated types
            raise InputError(
                f"Cannot load the pretrained weights {source}: {summarize_exception(error)}\n"
                "Set backbone.pretrained to a local file that matches this ResNet, "
                "or to null for random initialization."
            ) from error
