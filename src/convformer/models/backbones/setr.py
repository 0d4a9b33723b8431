"""SETR (Zheng et al., 2021): a transformer on patches and a decoder without skip connections."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from convformer.config.sizes import check_image_size
from convformer.models.layers import Conv, ConvBnRelu, upsample
from convformer.models.seam import Backbone, Fix, Stage


class Setr(Backbone):
    """SETR. `Backbone` documents the shapes and the first four arguments.

    Args:
        decoder_width: Channels of the decoder.
        dropout: Dropout probability after the tokenizer and inside each block.
        **stage_options: `patch_size`, `dim`, `depth`, `heads`, `head_dim`, `mlp_dim` and
            `pooling_width` of the transformer. See `Stage`.

    Raises:
        InputError: If `image_size` is not a multiple of `patch_size`.
    """

    def __init__(
        self,
        fix: Fix,
        channels: int,
        classes: int,
        image_size: int,
        decoder_width: int,
        dropout: float,
        **stage_options: Any,
    ) -> None:
        super().__init__()
        stage = Stage(
            in_channels=channels,
            input_size=image_size,
            dropout=dropout,
            embedding_dropout=dropout,
            **stage_options,
        )
        check_image_size(image_size, stage.patch_size)
        self.patch_size = stage.patch_size
        self.encoder = fix.encoder(stage)
        self.coarse = ConvBnRelu(stage.dim, decoder_width)
        self.fine = ConvBnRelu(decoder_width, decoder_width)
        self.classify = Conv(decoder_width, classes, 1)

    @override
    def forward(self, image: Tensor) -> Tensor:
        x = upsample(self.coarse(self.encoder(image)))
        # A 1×1 convolution commutes with upsampling, so it runs first, on fewer pixels.
        logits = upsample(self.classify(self.fine(x)))
        return upsample(logits, self.patch_size / 4)
