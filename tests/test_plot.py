import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from torch_knn import plot


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_classes_get_colours_and_a_legend(ax, device):
    points = torch.randn(4, 2, device=device, requires_grad=True)
    assert plot.embedding(points, torch.tensor([7, -1, 3, 7], device=device), ax) is ax
    (dots,) = ax.collections
    np.testing.assert_array_equal(dots.get_offsets(), points.detach().cpu())
    assert np.unique(dots.get_facecolors(), axis=0, return_counts=True)[1].max() == 2
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["unlabelled", "3", "7"]


def test_fractions_get_a_colour_bar(ax):
    plot.embedding(np.eye(2), [0.5, 2], ax)
    assert (len(ax.figure.axes), ax.get_legend()) == (2, None)


@pytest.mark.parametrize("label", [1, 0.5])
def test_points_without_a_label_are_drawn(ax, label):
    plot.embedding(np.eye(2), [label, np.nan], ax)
    assert np.ma.count(ax.collections[0].get_offsets()) == 4


def test_wrong_shapes(ax):
    with pytest.raises(ValueError, match=r"points must have shape \[n, 2\]"):
        plot.embedding(np.eye(3), ax=ax)
    with pytest.raises(ValueError, match=r"labels must have shape \[2\]"):
        plot.embedding(np.eye(2), [1], ax)
