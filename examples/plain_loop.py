"""A plain training loop under one budget: python examples/plain_loop.py [--budget 50%]"""

import argparse

import torch
from torch import Tensor, nn

import ac_compile


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(argv)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"

    model = nn.Sequential(*(Block(32) for _ in range(12))).to(device)
    ac_compile.compile(model, options.budget, blocks=Block, compiler=options.compiler)

    optimizer = torch.optim.AdamW(model.parameters())
    inputs, losses = torch.randn(2048, 32, device=device), []
    for step in range(options.steps):
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
