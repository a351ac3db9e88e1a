"""Shows which measurements of a wine move its point in a UMAP layout, and which way."""

import argparse
from pathlib import Path

import torch
from matplotlib import pyplot
from sklearn.datasets import load_wine
from torch import Tensor

import torch_knn

# In standard deviations.
NUDGE = 0.002
ARROWS = 4


def draw(layout: Tensor, kinds: Tensor, wine: int, moves: dict[str, Tensor], path: Path) -> None:
    """`moves` go from the longest to the shortest."""
    figure, (axes, bars) = pyplot.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    torch_knn.plot.embedding(layout, kinds, axes).set_title(f"Where more of each takes wine {wine}")
    lengths = [float(move.norm()) for move in moves.values()]
    colours = [f"C{3 + rank}" if rank < ARROWS else "silver" for rank in range(len(moves))]
    scale = 0.3 * float((layout.amax(0) - layout.amin(0)).max()) / lengths[0]
    for move, colour in zip(list(moves.values())[:ARROWS], colours, strict=False):
        axes.arrow(*layout[wine].tolist(), *(scale * move).tolist(), width=0.05, color=colour)
    bars.barh(list(moves), lengths, color=colours)
    bars.invert_yaxis()
    bars.set_xlabel("distance moved for one standard deviation")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    )
    parser.add_argument("--wine", type=int, default=83, help="a row, from 0 to 177")
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()

    # Forina's wines, from the UCI repository, as bundled with scikit-learn.
    data, wine = load_wine(), arguments.wine
    rows = torch.tensor(data.data, device=arguments.device)
    rows = ((rows - rows.mean(0)) / rows.std(0)).requires_grad_()
    anchor = torch_knn.UMAP(random_state=0).fit(rows).embedding_.double()
    layout = torch_knn.umap.embed(rows, anchor=anchor)
    # One backward pass for each axis of the layout. The result is [columns, axes].
    gradients = [torch.autograd.grad(axis, rows, retain_graph=True)[0] for axis in layout[wine]]
    moves, layout = torch.stack(gradients, 2)[wine], layout.detach()

    order = moves.norm(dim=1).argsort(descending=True).tolist()
    nudged = rows.detach().clone()
    nudged[wine, order[0]] += NUDGE
    actual = (torch_knn.umap.embed(nudged, anchor=anchor) - layout)[wine] / NUDGE
    print(f"wine {wine} answers most to {data.feature_names[order[0]]}")
    print(f"predicted move: {moves[order[0]].norm():.4f}")
    print(f"actual move: {actual.norm():.4f}")

    if arguments.picture:
        by_name = {data.feature_names[column]: moves[column].cpu() for column in order}
        draw(layout.cpu(), torch.tensor(data.target), wine, by_name, arguments.picture)


if __name__ == "__main__":
    main()
