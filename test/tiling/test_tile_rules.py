"""Parts that the whole-graph tests cannot reach on a CPU, or only at one shape."""

import pytest
import sympy
import torch
from joints import size_of
from torch.fx.experimental.proxy_tensor import make_fx

from ac_compile import tiling
from ac_compile.joint import Sizes
from ac_compile.joint._torch import symbols
from ac_compile.tiling.bounds import TileSizes
from ac_compile.tiling.slicings import Axis
from ac_compile.tiling.tiles import Tiles

aten = torch.ops.aten


def flash(q, k, v, chance):
    out, sums, *rest, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, chance)
    backward = aten._scaled_dot_product_flash_attention_backward
    return backward(out.cos(), q, k, v, out, sums, *rest, chance, False, seed, offset)


def efficient(q, k, v, chance):
    out, sums, seed, offset = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, chance)
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(out.cos(), q, k, v, None, out, sums, seed, offset, chance, [True, True, True, False])[:3]


def cudnn(q, k, v, chance):
    out, sums, *rest, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, chance)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return backward(out.cos(), q, k, v, out, sums, seed, offset, None, *rest, chance, False)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
@pytest.mark.parametrize("chance", [0.0, 0.1])
def test_cuda_attention_is_tiled_unless_it_draws(kernel, chance):
    def program(x):
        inner = x.sin().cos().tanh().exp().sin().cos().tanh().exp()
        return [sum(grad.sum() for grad in kernel(inner.sin(), inner.cos(), inner.tanh(), chance))]

    module = make_fx(program, tracing_mode="fake")(torch.empty(5, 2, 64, 16, device="meta"))
    offered = tiling.candidates(module, 1, size_of)
    graph = (offered[-1].build() if offered else module).graph
    sizes = [node.args[0].meta["val"].shape[0] for node in graph.nodes if "scaled_dot_product" in node.name]
    assert sizes == [5, 5] if chance else (len(sizes) >= 4 and max(sizes) <= 3)


@pytest.mark.parametrize("counts", [(8,), (5,), (2, 4)])
def test_the_planned_size_of_a_tile_covers_the_whole_range(counts):
    length = rows = sympy.Symbol("s", integer=True, positive=True)
    for count in counts:
        rows = Tiles(count, rows).length(Axis(0, 1, rows), count - 1)
    assert rows.has(symbols.FloorDiv)
    longest = max(rows.subs(length, value) for value in range(100, 257))
    assert longest > rows.subs(length, 256)
    assert longest <= TileSizes(Sizes({length: (100, 256)}), torch.fx.Graph()).most(rows) <= longest + 4
