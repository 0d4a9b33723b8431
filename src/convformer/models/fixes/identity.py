"""The control without transformer blocks, as in Primus (Wald et al., 2025)."""

from typing_extensions import override

from convformer.models.seam import Fix


class IdentityFix(Fix):
    """`fix=identity`: keeps the tokenizer and removes every transformer block."""

    @override
    def count_blocks(self, depth: int) -> int:
        return 0
