"""Draw the gallery's images and maps on one canvas, which is many times faster than an axes for each."""

import math
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_mcdu.record import SCORE_THRESHOLD, Record
from lightning_mcdu.reporting.cells import escape_text, format_numbers, get_ranking_values
from lightning_mcdu.reporting.terms import get_class_name, get_task_terms

# A page has the shape of TensorBoard's cards, which show it at half its size: no text may be smaller than _FONT_SIZE.
PAGE_WIDTH, PAGE_HEIGHT = 700, 430  # all lengths are pixels
_FONT_SIZE = 14.5  # points, which are 20 pixels
_LINE_HEIGHT = 23
_GAP = 6
_TITLE_HEIGHT = 30
_MAX_SAMPLES = 20
_MAX_LEGEND_ENTRIES = 5
_MAX_BOXES = 12  # of one image
_MIN_BOX_SCORE = 0.2
_BOX_BALD_LEVELS = (0, 0.1, 0.4)  # in the legend; the last is the end of the colour scale
_NUM_COLUMNS = 5
_TILE_SIZE = 112
_CHAR_WIDTH = 11.5  # the average width of a character
_RED, _GREY = "#c03000", "#555555"
_TEXT_STYLE: dict[str, Any] = {"fontsize": _FONT_SIZE, "linespacing": 1.1, "parse_math": False, "usetex": False}


def paginate_gallery(record: Record) -> list[slice]:
    """Return the slice of the gallery on each page: two rows of images, or one row of images with their maps."""
    count = min(max(map(len, record.gallery.values()), default=0), _MAX_SAMPLES)
    page_size = _NUM_COLUMNS * _count_sample_rows(record)
    return [slice(first, min(first + page_size, count)) for first in range(0, count, page_size)]


def draw_page(axes: Axes, record: Record, page: slice) -> None:
    """Fill axes of ``PAGE_WIDTH`` by ``PAGE_HEIGHT`` pixels. Each sample has a caption, and under it its tiles."""
    has_maps = _count_sample_rows(record) == 1
    has_legend = "pred" in record.gallery or bool(record.detections)
    margin = 150 if has_maps else 68  # for the labels of the captions' lines, and of the maps
    column_width = (PAGE_WIDTH - margin) // _NUM_COLUMNS
    values = get_ranking_values(record, record.gallery_index[page])
    captions = _format_captions(record, values, int((column_width - _GAP) / _CHAR_WIDTH))
    caption_height = _LINE_HEIGHT * len(captions) + _GAP // 2
    sample_height = (PAGE_HEIGHT - _TITLE_HEIGHT - (_TITLE_HEIGHT if has_legend else 0)) // _count_sample_rows(record)
    row_height = (sample_height - caption_height - _GAP // 2) // len(record.gallery)
    size = next(iter(record.gallery.values())).shape[-2:]
    scale = min(min(_TILE_SIZE, row_height - 2) / size[0], (column_width - _GAP) / size[1])
    height, width = (max(round(side * scale), 1) for side in size)
    layers = dict(_render_layer(name, part, page, (height, width)) for name, part in record.gallery.items())

    canvas = np.zeros((PAGE_HEIGHT, PAGE_WIDTH, 4), np.uint8)
    for sample, lines in enumerate(zip(*captions.values(), strict=True)):
        row, column = divmod(sample, _NUM_COLUMNS)
        left = margin + column * column_width
        top = _TITLE_HEIGHT + row * sample_height + caption_height
        is_wrong = "true" in captions and get_task_terms(record).has_classes and values["error"][sample] == 1
        axes.text(left, top - 2, "\n".join(lines), va="bottom", color=_RED if is_wrong else None, **_TEXT_STYLE)
        if column == 0:
            axes.text(left - _GAP, top - 2, "\n".join(captions), ha="right", va="bottom", color=_GREY, **_TEXT_STYLE)
        if record.detections:
            _draw_boxes(axes, record, values["index"][sample], (left, top, width, height))
        for label, tiles in layers.items():
            canvas[top : top + height, left : left + width] = tiles[sample]
            if column == 0 and has_maps:
                axes.text(left - _GAP, top + height / 2, label, ha="right", va="center", color=_GREY, **_TEXT_STYLE)
            top += row_height
    axes.imshow(canvas, interpolation="nearest", origin="upper")
    axes.set_axis_off()
    subject = f"Most uncertain by {get_task_terms(record).epistemic_name}"
    if record.info.gallery_ranking == "picks":
        subject = "Picks to label next"
    title = f"{subject}: {page.start + 1} to {page.stop}"
    axes.text(PAGE_WIDTH / 2, 4, title, ha="center", va="top", weight="bold", **_TEXT_STYLE)
    if "pred" in record.gallery:
        _draw_legend(axes, record, record.gallery["pred"][page])
    if record.detections:
        _draw_box_legend(axes)


def _draw_boxes(axes: Axes, record: Record, index: int, tile: tuple[int, int, int, int]) -> None:
    """Outline an image's boxes in its ``tile``, (left, top, width, height). The colour shows each one's BALD."""
    left, top, width, height = tile
    boxes = record.detections[index]
    longer_side = record.tables["image_size"][record.rows(torch.tensor(index))].max()  # the thumbnail is letterboxed
    rows = (boxes["scores"] >= _MIN_BOX_SCORE).nonzero()[:_MAX_BOXES, 0]
    fractions = (boxes["boxes"][rows].view(-1, 2, 2) / longer_side).clamp(0, 1)
    corners = fractions * torch.tensor([width, height]) + torch.tensor([left, top]) - 0.5
    for (start, end), row in zip(corners, rows, strict=True):
        colour = _get_box_colour(float(boxes["bald"][row]))
        line_style = "-" if boxes["scores"][row] >= SCORE_THRESHOLD else ":"
        rectangle = Rectangle(start.tolist(), *(end - start).tolist(), fill=False, linewidth=1.5)
        rectangle.set(edgecolor=colour, linestyle=line_style)
        axes.add_artist(rectangle)


def _get_box_colour(bald: float) -> Any:
    return colormaps["cool"](math.sqrt(bald / _BOX_BALD_LEVELS[-1]))


def _draw_box_legend(axes: Axes) -> None:
    labels = [f"BALD {_BOX_BALD_LEVELS[0]:g}", *(f"{level:g}" for level in _BOX_BALD_LEVELS[1:])]
    patches = [
        Patch(color=_get_box_colour(level), label=f" {label}")
        for level, label in zip(_BOX_BALD_LEVELS, labels, strict=True)
    ]
    patches.append(Patch(fill=False, linestyle=":", linewidth=1.5, label=f" score below {SCORE_THRESHOLD}"))
    _add_legend(axes, patches)


def _count_sample_rows(record: Record) -> int:
    return 2 if record.gallery.keys() <= {"image"} else 1


def _draw_legend(axes: Axes, record: Record, pred: Tensor) -> None:
    """Draw a legend for the most frequent classes in ``pred``."""
    labels, counts = pred.unique(return_counts=True)
    classes = sorted(labels[counts.argsort(descending=True)[:_MAX_LEGEND_ENTRIES]].tolist())
    max_chars = int(PAGE_WIDTH / len(classes) / _CHAR_WIDTH) - 2
    first = get_task_terms(record).first_class_in_maps
    names = [_format_prediction(record, label - first, max_chars) if label >= first else "none" for label in classes]
    patches = [
        Patch(color=tuple(colour / 255), label=f" {name}")
        for name, colour in zip(names, _get_class_colours(np.array(classes)), strict=True)
    ]
    _add_legend(axes, patches)


def _add_legend(axes: Axes, patches: list[Patch]) -> None:
    spacing = {"handlelength": 0.8, "handletextpad": 0, "columnspacing": 0.7, "borderaxespad": 0, "borderpad": 0.2}
    legend = axes.legend(handles=patches, loc="lower center", ncols=len(patches), frameon=False, **spacing)
    for text in legend.get_texts():
        text.set(**_TEXT_STYLE)


def _render_layer(name: str, values: Tensor, page: slice, tile_size: tuple[int, int]) -> tuple[str, NDArray[np.uint8]]:
    """Return a row's label, and its tiles as ``[samples, height, width, RGBA]``. All pages share one colour scale."""
    part = values[page]
    planes = interpolate(part.float() if name == "image" else part[:, None].float(), tile_size, mode="nearest-exact")
    if name == "image":
        return "input", torch.cat([planes, torch.full_like(planes[:, :1], 255)], 1).movedim(1, -1).byte().numpy()
    if name == "pred":
        return "prediction", _get_class_colours(planes[:, 0].long().numpy())
    max_value = float(values.max())
    return f"{name}\n0-{max_value:.2g} nats", colormaps["magma"](planes[:, 0].numpy() / (max_value or 1), bytes=True)


def _get_class_colours(labels: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return an RGBA colour for each label, the same in every epoch. The first ten are the most distinct."""
    paired, extra = (colormaps[name](np.arange(20), bytes=True) for name in ("tab20", "tab20b"))
    palette = np.concatenate([paired[::2], paired[1::2], extra])
    return palette[labels % len(palette)]


def _format_captions(record: Record, values: dict[str, list[Any]], max_chars: int) -> dict[str, list[str]]:
    """Return each caption line's label, and its text for each sample in ``values``."""
    terms = get_task_terms(record)
    lines = {"index": list(map(str, values["index"]))}
    if record.stochastic:
        lines[terms.epistemic_label] = format_numbers(values[terms.parts[2]])
    for name, label in (("pred", "pred"), ("target", "true")):
        if name in values:
            lines[label] = [_format_prediction(record, value, max_chars) for value in values[name]]
    return lines


def _format_prediction(record: Record, value: float | None, max_chars: int) -> str:
    if value is None:
        return "-"
    if not get_task_terms(record).has_classes:
        return f"{value:.4g}"
    name = escape_text(get_class_name(record, int(value)))
    font = get_font(findfont(FontProperties()))
    if not all(font.get_char_index(ord(char)) for char in name):  # the font lacks a glyph
        name = f"class {int(value)}"
    head = max_chars // 2
    return name if len(name) <= max_chars else f"{name[:head]}..{name[head + 1 - max_chars :]}"
