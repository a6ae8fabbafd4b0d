"""Trains PyTorch Geometric's SchNet on the forces of generated molecules, within a memory budget.

python examples/force_field.py [--budget 64MiB] [--steps 20]
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import SchNet

import ac_compile

CUTOFF = 5.0


class Molecules(NamedTuple):
    elements: Tensor
    positions: Tensor
    owners: Tensor
    """The molecule of each atom."""
    edges: Tensor
    energies: Tensor
    forces: Tensor


def molecules(count: int, generator: torch.Generator) -> Molecules:
    """Clouds of 20 to 40 atoms, with a Morse potential between each two that are near."""
    sizes = torch.randint(20, 41, (count,), generator=generator)
    owners = torch.arange(count).repeat_interleave(sizes)
    positions = (5 * torch.rand(len(owners), 3, generator=generator)).requires_grad_()
    is_near = (torch.cdist(positions, positions) < CUTOFF) & (owners[:, None] == owners)
    edges = is_near.fill_diagonal_(False).nonzero().T.contiguous()
    lengths = (positions[edges[0]] - positions[edges[1]]).norm(dim=1)
    energies = torch.zeros(count).index_add(0, owners[edges[0]], 0.01 * (1 - (1 - lengths).exp()).square())
    (slopes,) = torch.autograd.grad(energies.sum(), positions)
    elements = torch.randint(1, 9, owners.shape, generator=generator)
    return Molecules(elements, positions.detach(), owners, edges, energies.detach(), -slopes)


def batches(steps: int, count: int) -> Iterator[Molecules]:
    generator = torch.Generator().manual_seed(0)
    return (molecules(count, generator) for _ in range(steps))


class GivenEdges(nn.Module):
    """Takes the neighbour list from the batch. SchNet's own search needs a compiled extension."""

    edges: Tensor

    def forward(self, positions: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        return self.edges, (positions[self.edges[0]] - positions[self.edges[1]]).norm(dim=1)


def schnet(width: int = 64, depth: int = 4) -> SchNet:
    torch.manual_seed(0)
    return SchNet(width, width, depth, cutoff=CUTOFF, interaction_graph=GivenEdges())


def loss_of(model: SchNet, batch: Molecules) -> Tensor:
    model.interaction_graph.edges = batch.edges
    positions = batch.positions.detach().requires_grad_()
    energies = model(batch.elements, positions, batch.owners).squeeze(1)
    (slopes,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
    return F.mse_loss(-slopes, batch.forces) + 0.01 * F.mse_loss(energies, batch.energies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="64MiB")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    model = schnet()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    budgeted_loss = ac_compile.compile(loss_of, args.budget, compiler=args.compiler)  # The one line.
    for step, batch in enumerate(batches(args.steps, count=16)):
        loss = budgeted_loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step}: {len(batch.elements)} atoms, {batch.edges.size(1)} edges, loss {loss.item():.4f}"
        )


if __name__ == "__main__":
    main()
