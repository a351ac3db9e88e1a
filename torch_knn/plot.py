"""Pictures of embeddings. They need matplotlib, which is imported on first use."""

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

    if count <= 20:
        return np.asarray(colormaps["tab10" if count <= 10 else "tab20"](np.arange(count)))
    numbers = np.arange(count)
    hues = numbers * (np.sqrt(5) - 1) / 2 % 1
    saturations, values = np.array([(0.85, 0.9), (0.45, 0.95), (0.9, 0.55)])[numbers % 3].T
    return colors.to_rgba_array(colors.hsv_to_rgb(np.stack([hues, saturations, values], 1)))


def _draw_classes(ax: "Axes", points: NDArray[Any], labels: NDArray[Any], **style: Any) -> None:  # noqa: ANN401
    from matplotlib.lines import Line2D

    classes, codes = np.unique(labels, return_inverse=True)
    names = [str(name) for name in classes]
    is_known = np.array([name not in ("-1", "-1.0", "nan") for name in names], dtype=bool)
    colours = np.tile(_UNLABELLED_COLOUR, (len(classes), 1))
    colours[is_known] = _palette(int(is_known.sum()))
    ax.scatter(points[:, 0], points[:, 1], c=colours[codes], **style)
    if 0 < is_known.sum() <= _MOST_LEGEND_ENTRIES:
        legend = ax.legend(
            [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours],
            # Set below: as labels, they would be read as formulas, or hidden by a leading "_".
            ["class"] * len(names),
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            frameon=False,
            ncols=-(-int(is_known.sum()) // _LEGEND_ROWS),
            fontsize="small" if len(names) > _LEGEND_ROWS else None,
        )
        for text, name, known in zip(legend.get_texts(), names, is_known, strict=True):
            text.set(text=name if known else "unlabelled", parse_math=False, usetex=False)


def embedding(
    points: Tensor | ArrayLike, labels: Tensor | ArrayLike | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draws `points` `[n, 2]` on `ax`, or on a new figure.

    Classes get a colour each and a legend, and -1 or NaN is grey. Other labels get a colour bar.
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
        _draw_classes(ax, places, values.astype(str) if values.dtype == object else values, **style)
    ax.set(xticks=[], yticks=[], aspect="equal", adjustable="datalim")
    return ax
