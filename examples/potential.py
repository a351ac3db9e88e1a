"""Fits a small interatomic potential to the energies, forces and stresses of periodic crystals.

The crystals are strained and rattled copper, in Å and eV. A Morse potential labels them.
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_knn
from torch_knn.diagnostics import can_use_cuda

CUTOFF = 5.0
LATTICE_CONSTANT = 3.6
FACE_CENTRED = torch.tensor([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])


class Crystals(NamedTuple):
    positions: Tensor  # [atoms, 3]
    cells: Tensor  # [crystals, 3, 3]
    owners: Tensor  # Each atom's crystal.


class Labels(NamedTuple):
    energies: Tensor  # Of an average atom of each crystal.
    forces: Tensor
    stresses: Tensor


def random_crystals(count: int, device: str) -> Crystals:
    """They have 4 to 32 atoms. The smallest cells are narrower than the cutoff."""
    positions, cells = [], []
    for repeats in torch.randint(1, 3, (count, 3)):
        corners = torch.cartesian_prod(*(torch.arange(int(each)) for each in repeats))
        lattice = LATTICE_CONSTANT * (torch.eye(3) + 0.04 * torch.randn(3, 3))
        sites = (corners.unsqueeze(1) + FACE_CENTRED).flatten(0, 1) @ lattice
        positions.append(sites + 0.08 * torch.randn_like(sites))
        cells.append(repeats.unsqueeze(1) * lattice)
    owners = torch.repeat_interleave(torch.tensor([len(each) for each in positions]))
    parts = torch.cat(positions), torch.stack(cells), owners
    return Crystals(*(part.to(device) for part in parts))


def morse(lengths: Tensor) -> Tensor:
    decay = torch.exp(-1.36 * (lengths - 2.87))
    return 0.34 * (decay.square() - 2 * decay)


class PairNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(1.5, CUTOFF, 12))
        self.layers = nn.Sequential(nn.Linear(12, 16), nn.SiLU(), nn.Linear(16, 1))

    def forward(self, lengths: Tensor) -> Tensor:
        bumps = torch.exp(-4 * (lengths.unsqueeze(1) - self.centres).square())
        energies: Tensor = self.layers(bumps).squeeze(1)
        return energies


def predict(pair_energy: Callable[[Tensor], Tensor], crystals: Crystals) -> Labels:
    """Forces are the energy's gradient in the positions, and stresses that in a strain."""
    ptr = torch_knn.batch_to_ptr(crystals.owners)
    strains = torch.zeros_like(crystals.cells, requires_grad=True)
    positions = crystals.positions.clone().requires_grad_()
    strained = positions + torch.einsum("ai,aij->aj", positions, strains[crystals.owners])
    cells = crystals.cells + crystals.cells @ strains

    pairs = torch_knn.neighbor_list(strained, CUTOFF, ptr, cells, half=True)
    lengths = pairs.vectors.norm(dim=1)
    # The energy must fade to 0 at the cutoff, or it would jump as pairs come and go.
    of_pairs = pair_energy(lengths) * (1 + torch.cos(math.pi * lengths / CUTOFF)) / 2
    energies = of_pairs.new_zeros(len(cells)).index_add(0, crystals.owners[pairs.i], of_pairs)

    slopes, virials = torch.autograd.grad(energies.sum(), (positions, strains), create_graph=True)
    volumes = crystals.cells.det().abs().view(-1, 1, 1)
    return Labels(energies / ptr.diff(), -slopes, virials / volumes)


def errors_of(predicted: Labels, labels: Labels) -> Tensor:
    """The root mean square error of each kind of label, as a share of that kind's spread."""
    pairs = zip(predicted, labels, strict=True)
    return torch.stack([(own - true).square().mean().sqrt() / true.std() for own, true in pairs])


def labelled_crystals(count: int, device: str) -> tuple[Crystals, Labels]:
    crystals = random_crystals(count, device)
    return crystals, Labels(*(each.detach() for each in predict(morse, crystals)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if can_use_cuda() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    crystals, labels = labelled_crystals(16, arguments.device)
    held_out, held_out_labels = labelled_crystals(16, arguments.device)
    network = PairNetwork().to(arguments.device)

    def report(when: str) -> None:
        errors = errors_of(predict(network, held_out), held_out_labels)
        for name, error in zip(Labels._fields, errors.tolist(), strict=True):
            print(f"relative error of held-out {name} {when} training: {error:.4f}")

    report("before")
    optimizer = torch.optim.LBFGS(
        network.parameters(), max_iter=arguments.steps, line_search_fn="strong_wolfe"
    )

    def measure_loss() -> Tensor:
        optimizer.zero_grad()
        loss = errors_of(predict(network, crystals), labels).square().sum()
        torch.autograd.backward(loss)
        return loss

    optimizer.step(measure_loss)
    report("after")


if __name__ == "__main__":
    main()
