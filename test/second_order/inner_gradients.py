"""Losses that hold a gradient, as people write them."""

import copy
import warnings

import torch
from torch import nn
from torch.nn import functional as F

import ac_compile
from ac_compile.testing import measure_peak

ROWS, WIDTH = 2048, 16


def mlp(depth=4, activation=nn.Tanh, outputs=1):
    blocks = (
        nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), activation(), nn.Linear(4 * WIDTH, WIDTH))
        for _ in range(depth)
    )
    return nn.Sequential(*blocks, nn.Linear(WIDTH, outputs))


def points(count=ROWS):
    return torch.randn(count, WIDTH)


def slope_of(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


class Potential(nn.Module):
    """Passes messages along edges, and returns the energy and the forces."""

    def __init__(self, depth=2):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, WIDTH), nn.Linear(WIDTH, 1)
        self.filters = nn.ModuleList(mlp(1, nn.SiLU, WIDTH) for _ in range(depth))

    def forward(self, kinds, places, source, target):
        with torch.enable_grad():
            places.requires_grad_(True)
            lengths = (places[source] - places.index_select(0, target)).norm(dim=1, keepdim=True)
            basis, h = torch.exp(-((lengths - torch.linspace(0, 4, WIDTH)) ** 2)), self.embed(kinds)
            for weigh in self.filters:
                h = h + torch.zeros_like(h).index_add(0, target, h[source] * weigh(basis)).tanh()
            energy = self.out(h).sum()
            (slope,) = torch.autograd.grad(energy, places, create_graph=self.training)
        return energy, -slope


def molecule(atoms=128, edges=8192):
    source = torch.randint(atoms, (edges,))
    target = (source + torch.randint(1, atoms, (edges,))) % atoms
    return torch.randint(5, (atoms,)), torch.randn(atoms, 3), source, target


def on_forces(model, *batch):
    energy, forces = model(*batch)
    return F.mse_loss(forces, torch.ones_like(forces)) + 1e-4 * energy.square()


def train(model, loss, batches, between=lambda step: None):
    """Each step's peak, and all that a user could notice of it."""
    peaks, seen = [], []
    for number, batch in enumerate(copy.deepcopy(batches)):
        between(number)
        model.zero_grad()
        torch.manual_seed(number)
        losses = []

        def step(batch=batch, losses=losses):
            (value := loss(model, *batch)).backward()
            losses.append(value.detach())

        peaks.append(measure_peak(step))
        # A bias that only the energy has gets no gradient from the forces, or one of zero.
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        seen.append([x.clone() for x in (*losses, *gradients, *model.buffers(), torch.get_rng_state())])
    return peaks, seen


def assert_same(found, expected):
    for ours, eagers in zip(found, expected, strict=True):
        largest = max(x.abs().max().item() for x in eagers[1:] if x.is_floating_point())
        torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-5 * largest)


def check(model, loss, batches, share=None, between=lambda step: None, **options):
    """Eager's gradients, within a share of eager's peak. Returns the warnings."""
    usual, expected = train(copy.deepcopy(model), loss, batches, between)
    budget = int(share * max(usual)) if share else "1GiB"
    compiled = ac_compile.compile(loss, budget, **{"compiler": "aot_eager"} | options)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        peaks, found = train(model, compiled, batches, between)
    assert_same(found, expected)
    assert not share or max(peaks) <= budget, (peaks, budget)
    messages = [str(each.message) for each in heard if each.category is UserWarning]
    assert not any("Could not compile" in message or "budget" in message for message in messages), messages
    return messages
