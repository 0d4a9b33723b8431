"""Create figures and save them as PNG and PDF."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from convformer.reporting.figures.style import RC_PARAMS

_MAX_NAME_LENGTH = 120
_METADATA = {"png": None, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class SavedFigure:
    """A figure's PNG file and its caption. The PDF file has the same stem."""

    png_path: Path
    caption: str


@dataclass
class FigureWriter:
    """Saves the figures of one study.

    Attributes:
        output_directory: The directory of the figure files.
        file_prefix: The start of each file name.
        saved_figures: The figures that have been saved, in order.
    """

    output_directory: Path
    file_prefix: str
    saved_figures: list[SavedFigure] = field(default_factory=list)

    @contextmanager
    def create_figure(
        self, name: str, caption: str, grid_shape: tuple[int, int], panel_size: tuple[float, float]
    ) -> Iterator[tuple[Figure, Any]]:
        """Yield a figure and its array of axes, and save the figure on exit.

        Args:
            name: The file stem after `file_prefix`. If an earlier figure has it, a number is added.
            caption: The text below the figure on the HTML page.
            grid_shape: The shape of the array of axes, as (rows, columns).
            panel_size: Each panel's (width, height) in inches.
        """
        with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            (row_count, column_count), (width, height) = grid_shape, panel_size
            figure_size = (max(3.6, width * column_count + 0.6), height * row_count + 0.3)
            figure = Figure(figure_size, layout="constrained")
            yield figure, figure.subplots(row_count, column_count, squeeze=False)
            stem = self._select_stem(name)
            self.output_directory.mkdir(exist_ok=True)
            for suffix, metadata in _METADATA.items():
                figure.savefig(
                    self.output_directory / f"{stem}.{suffix}", dpi=200, metadata=metadata
                )
        self.saved_figures.append(SavedFigure(self.output_directory / f"{stem}.png", caption))

    def _select_stem(self, name: str) -> str:
        words = re.sub(r"[^a-z0-9_]+", "-", name.lower()).replace("-_", "_")[-_MAX_NAME_LENGTH:]
        used_stems = {figure.png_path.stem for figure in self.saved_figures}
        stems = (f"{self.file_prefix}_{words}{n if n > 1 else ''}" for n in count(1))
        return next(stem for stem in stems if stem not in used_stems)
