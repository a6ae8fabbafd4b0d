"""What one GPU holds besides a step's own tensors: its part of the model, and what joins the parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass

from torch import Tensor, nn

from ..watch import ShardedUnit, Sharding, sharding_among
from .checks import require_count, require_one_of

STRATEGIES = ("fsdp", "ddp")
MOST_GPUS, MOST_MICRO_STEPS = 2**17, 2**16


@dataclass(frozen=True)
class Held:
    """Bytes that are there before the step begins, and so outside its budget."""

    weights: int
    optimizer: int
    inputs: int
    accumulated: int = 0
    """The gradients of earlier micro-steps."""
    buckets: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Parallel:
    gpus: int = 1
    strategy: str = "fsdp"
    accumulate: int = 1
    optimizer_in_backward: bool = False
    """Each gradient is applied and dropped as soon as it exists."""

    @classmethod
    def of(cls, gpus: object, strategy: object, accumulate: object, in_backward: object = False) -> Parallel:
        if not isinstance(in_backward, bool):
            raise TypeError(f"optimizer_in_backward={in_backward!r} is not known. Use True or False.")
        if in_backward and accumulate != 1:
            raise ValueError(
                f"An optimizer in the backward drops each gradient, so it cannot accumulate {accumulate} "
                "micro-steps. Leave one of the two out."
            )
        return cls(
            require_count("gpus", gpus, MOST_GPUS),
            require_one_of("strategy", strategy, STRATEGIES),
            require_count("accumulate", accumulate, MOST_MICRO_STEPS),
            in_backward,
        )

    @property
    def shards(self) -> int:
        return self.gpus if self.strategy == "fsdp" else 1

    def elements(self, tensor: Tensor) -> int:
        """On one GPU. FSDP splits a parameter's rows, padded to divide, and leaves buffers whole."""
        if not isinstance(tensor, nn.Parameter) or not tensor.dim() or not tensor.numel():
            return tensor.numel()
        return -(-len(tensor) // self.shards) * (tensor.numel() // len(tensor))

    def bytes_of(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.elements(tensor) * tensor.element_size() for tensor in tensors)

    def held(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], state: Callable[[int], int] | None
    ) -> Held:
        """`state` gives the optimizer's bytes for an element of so many bytes."""
        trained = [weight for weight in weights if weight.requires_grad]
        gradients = self.bytes_of(trained)
        return Held(
            self.bytes_of(weights),
            sum(self.elements(weight) * state(weight.element_size()) for weight in trained) if state else 0,
            self.bytes_of(inputs),
            accumulated=gradients * (self.accumulate > 1),
            buckets=gradients * (self.gpus > 1 and self.strategy == "ddp"),
        )

    def sharding(self, weights: Sequence[Tensor], blocks: Sequence[nn.Module]) -> Sharding:
        """With `fully_shard` on each block, and then on the model."""
        if self.shards == 1:
            return Sharding()

        def unit(path: str, tensors: Iterable[Tensor]) -> ShardedUnit:
            own = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
            sizes = (self.shards * self.bytes_of(each) for each in (own, (x for x in own if x.requires_grad)))
            return ShardedUnit(path, next(sizes), next(sizes), stays_gathered=False, kept_gradients={})

        inner = {id(tensor) for block in blocks for tensor in block.parameters()}
        units = [unit(str(place), block.parameters()) for place, block in enumerate(blocks)]
        return sharding_among([unit("", (weight for weight in weights if id(weight) not in inner)), *units])

    def words(self) -> list[str]:
        gpus = [f"{self.strategy.upper()} on {self.gpus} GPUs"] * (self.gpus > 1)
        steps = [f"{self.accumulate} micro-steps"] * (self.accumulate > 1)
        return gpus + steps + ["optimizer in the backward"] * self.optimizer_in_backward
