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


def test_labels_are_plain_text(ax):
    labels = ["$10_to_$20", "$x$", "_other", r"\alpha"]
    plot.embedding(np.eye(4)[:, :2], labels, ax)
    ax.figure.draw_without_rendering()
    texts = ax.get_legend().get_texts()
    assert sorted(text.get_text() for text in texts) == sorted(labels)
    assert not any(text.get_parse_math() for text in texts)


@pytest.mark.parametrize("classes", [11, 19, 20, 40, 300])
def test_each_class_has_a_colour_of_its_own(ax, classes):
    plot.embedding(np.zeros((classes, 2)), np.arange(classes), ax)
    as_drawn = (255 * ax.collections[0].get_facecolors()).round()
    assert len(np.unique(as_drawn, axis=0)) == classes


def test_missing_labels_of_any_kind_share_one_entry(ax):
    plot.embedding(np.zeros((5, 2)), np.array(["a", None, np.nan, "", -1], dtype=object), ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["unlabelled", "a"]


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
