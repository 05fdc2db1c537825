"""Compose the charts and the gallery into figures: one each for TensorBoard, or all in one for a notebook.

Positions are fixed, because matplotlib's automatic layout takes longer than the drawing.
"""

import io

import numpy as np
from numpy.typing import NDArray

from lightning_mcdu.record import Record

try:
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError(
        "Pictures need matplotlib. Install the extra `plot`: pip install 'lightning-mcdu[plot]'"
    ) from error

from lightning_mcdu.reporting.charts import Chart, select_charts
from lightning_mcdu.reporting.gallery import PAGE_HEIGHT, PAGE_WIDTH, draw_page, paginate_gallery

_DPI = 100  # all lengths here are pixels
_CHART_WIDTH, _CHART_HEIGHT = 467, 287
_CARD_DPI = 75  # a chart is then 350 x 215, like TensorBoard's cards, which drop whole rows of anything larger


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Render for a notebook, which shows a plain ``Figure`` only after pyplot has been used."""
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def draw_overview(record: Record) -> Figure:
    """Draw all charts and gallery pages that apply to ``record`` in one figure."""
    return _compose_figure(record, list(select_charts(record).values()), paginate_gallery(record))


def render_pictures(record: Record) -> dict[str, NDArray[np.uint8]]:
    """Render each chart and gallery page that applies to ``record`` as ``[height, width, 3]``."""
    images = {}
    for name, chart in select_charts(record).items():
        images[name] = _rasterise_figure(_compose_figure(record, [chart], []), _CARD_DPI)
    for page_number, page in enumerate(paginate_gallery(record), 1):
        name = "gallery" if page_number == 1 else f"gallery_{page_number}"
        images[name] = _rasterise_figure(_compose_figure(record, [], [page]), _DPI)
    return images


def _compose_figure(record: Record, charts: list[Chart], pages: list[slice]) -> Figure:
    """Draw a row of ``charts`` above the gallery's ``pages``, two per row."""
    gallery_width = min(len(pages), 2) * PAGE_WIDTH
    gallery_height = -(-len(pages) // 2) * PAGE_HEIGHT
    width = max(_CHART_WIDTH * max(len(charts), 1), gallery_width)
    height = gallery_height + (_CHART_HEIGHT if charts or not pages else 0)
    figure = NotebookFigure((width / _DPI, height / _DPI), _DPI)
    figure.set_layout_engine("none")  # overrides the user's rcParams

    def add_axes(left: float, bottom: float, axes_width: float, axes_height: float) -> Axes:
        return figure.add_axes((left / width, bottom / height, axes_width / width, axes_height / height))

    for index, chart in enumerate(charts):
        chart(add_axes(index * _CHART_WIDTH + 84, gallery_height + 48, _CHART_WIDTH - 108, _CHART_HEIGHT - 98), record)
    for index, page in enumerate(pages):
        row, column = divmod(index, 2)
        left = (width - gallery_width) // 2 + column * PAGE_WIDTH
        draw_page(add_axes(left, gallery_height - (row + 1) * PAGE_HEIGHT, PAGE_WIDTH, PAGE_HEIGHT), record, page)
    if not charts and not pages:
        message = "Nothing to draw. Charts need targets, or aleatoric\nand epistemic scores from equally many passes."
        figure.text(0.5, 0.5, message, ha="center", va="center")
    return figure


def _rasterise_figure(figure: Figure, dpi: int) -> NDArray[np.uint8]:
    figure.set_dpi(dpi)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
