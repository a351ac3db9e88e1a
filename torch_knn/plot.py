"""Pictures of embeddings. They need matplotlib, which is imported on first use."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["embedding"]

# Whole numbers in floating point are classes up to this many, and measurements beyond.
_MOST_FLOAT_CLASSES = 20
_LEGEND_ROWS = 25
_MOST_LEGEND_ENTRIES = 3 * _LEGEND_ROWS
_LEGEND_WIDTH = 30
# As text: -1, NaN, an empty cell and pandas' missing values.
_MISSING = ("-1", "-1.0", "nan", "", "<NA>", "NaT")
_UNLABELLED_COLOUR = (0.8, 0.8, 0.8, 1.0)


def _array(values: Tensor | ArrayLike) -> NDArray[Any]:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)


def _is_continuous(labels: NDArray[Any]) -> bool:
    if labels.dtype.kind != "f":
        return False
    known = np.unique(labels[~np.isnan(labels)])
    return len(known) > _MOST_FLOAT_CLASSES or bool((known != known.round()).any())


def _palette(count: int) -> NDArray[Any]:
    """That many different colours, of which neighbours in the list differ most."""
    from matplotlib import colormaps, colors

    numbers = np.arange(count)
    if count <= 10:
        return np.asarray(colormaps["tab10"](numbers))
    if count < 20:
        # Its light grey would pass for unlabelled.
        return np.asarray(colormaps["tab20"](numbers + (numbers >= 15)))
    hues = numbers * (np.sqrt(5) - 1) / 2 % 1
    saturations, values = np.array([(0.85, 0.9), (0.45, 0.95), (0.9, 0.55)])[numbers % 3].T
    return colors.to_rgba_array(colors.hsv_to_rgb(np.stack([hues, saturations, values], 1)))


def _draw_classes(ax: "Axes", points: NDArray[Any], labels: NDArray[Any], **style: Any) -> None:  # noqa: ANN401
    from matplotlib.lines import Line2D

    is_known = ~np.isin(labels.astype(str), _MISSING)
    classes, codes = np.unique(labels[is_known], return_inverse=True)
    palette = _palette(len(classes))
    colours = np.tile(_UNLABELLED_COLOUR, (len(labels), 1))
    colours[is_known] = palette[codes]
    ax.scatter(points[:, 0], points[:, 1], c=colours, **style)
    if not 0 < len(classes) <= _MOST_LEGEND_ENTRIES:
        return
    entries = [] if is_known.all() else [("unlabelled", _UNLABELLED_COLOUR)]
    entries += zip(map(str, classes), palette, strict=True)
    legend = ax.legend(
        [Line2D([], [], color=colour, marker="o", linestyle="") for _, colour in entries],
        # Set below: as labels, they would be read as formulas, or hidden by a leading "_".
        ["class"] * len(entries),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        ncols=-(-len(classes) // _LEGEND_ROWS),
        fontsize="small" if len(entries) > _LEGEND_ROWS else None,
    )
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=textwrap.fill(name, _LEGEND_WIDTH), parse_math=False, usetex=False)


def embedding(
    points: Tensor | ArrayLike, labels: Tensor | ArrayLike | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draws a two-dimensional embedding as a scatter plot.

    Args:
        points: The positions, `[n, 2]`, as a tensor or an array.
        labels: One label for each point, `[n]`, by which the points are coloured. Each class gets a
            colour of its own, and up to 75 classes get a legend. A class of -1 and a label of NaN
            are grey. Floating-point labels count as continuous, and get a colour bar, if any has a
            fraction or if there are more than 20 distinct values.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes that hold the plot.

    Raises:
        ImportError: If matplotlib is not installed.
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("torch_knn.plot needs matplotlib: pip install matplotlib") from error

    places = _array(points)
    if places.ndim != 2 or places.shape[1] != 2:
        raise ValueError(f"points must have shape [n, 2], got {list(places.shape)}")
    values = None if labels is None else _array(labels)
    if values is not None and values.shape != (len(places),):
        raise ValueError(f"labels must have shape [{len(places)}], got {list(values.shape)}")

    if ax is None:
        ax = pyplot.subplots(figsize=(8, 6.5), layout="constrained")[1]
    size = np.clip(25_000 / max(len(places), 1), 0.3, 30)
    style: dict[str, Any] = {"s": size, "linewidths": 0, "rasterized": True}
    if values is None:
        ax.scatter(*places.T, **style)
    elif _is_continuous(values):
        colours = pyplot.get_cmap().with_extremes(bad=_UNLABELLED_COLOUR)
        dots = ax.scatter(
            places[:, 0], places[:, 1], c=values, cmap=colours, plotnonfinite=True, **style
        )
        ax.figure.colorbar(dots, ax=ax)
    else:
        if values.dtype == object:
            values = np.array(["" if value is None else str(value) for value in values])
        _draw_classes(ax, places, values, **style)
    ax.set(xticks=[], yticks=[], aspect="equal", adjustable="datalim")
    return ax
