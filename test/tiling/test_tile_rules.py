"""Parts that the whole-graph tests cannot reach on a CPU, or only at one shape."""

from dataclasses import replace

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

pytestmark = pytest.mark.assumption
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


def layer_norm(x, mean, rstd):
    return aten.native_layer_norm_backward(
        x.cos(), x, x.shape[-1:], mean, rstd, None, None, [True, False, False]
    )[0]


def flash_of_another_forward(x, sums, seed):
    backward = aten._scaled_dot_product_flash_attention_backward
    return sum(backward(x.cos(), x, x, x, x.sin(), sums, seed, seed, 64, 64, 0.0, False, seed, seed))


def tiled_on_its_own(kernel, *inputs):
    """The forward ran whole, so each tile of the backward reads a slice of its statistics."""

    def program(x, *rest):
        return [kernel(x.sin().cos().tanh().exp().sin().cos().tanh().exp(), *rest).square().sum()]

    module = make_fx(program, tracing_mode="fake")(*inputs)
    mildest = tiling.candidates(module, 1, size_of)[0]
    # Among more tiles, small inputs are copied for another reason.
    tiled = replace(mildest, recipe=replace(mildest.recipe, most_tiles=2)).build()
    calls = [node for node in tiled.graph.nodes if "backward" in node.name]
    assert len(calls) == 2 and calls[0].args[0].meta["val"].shape[1] < inputs[0].shape[1]
    return program, tiled, calls


@pytest.mark.usefixtures("small_tiles")
def test_a_norm_tiled_along_the_sequence_reads_each_rows_own_statistics():
    inputs = torch.randn(2, 64, 64), torch.randn(2, 64, 1), torch.rand(2, 64, 1)
    program, tiled, _ = tiled_on_its_own(layer_norm, *inputs)
    torch.testing.assert_close(tiled(*inputs), program(*inputs))


@pytest.mark.usefixtures("small_tiles")
def test_cuda_attention_tiled_along_the_heads_gets_its_sums_side_by_side():
    inputs = (torch.empty(shape, device="meta") for shape in [(2, 16, 64, 16), (2, 16, 64), (2,)])
    _, _, calls = tiled_on_its_own(flash_of_another_forward, *inputs)
    assert all(call.args[5].meta["val"].is_contiguous() for call in calls)


@pytest.mark.parametrize("counts", [(8,), (5,), (2, 4)])
def test_the_planned_size_of_a_tile_covers_the_whole_range(counts):
    length = rows = sympy.Symbol("s", integer=True, positive=True)
    for count in counts:
        rows = Tiles(count, rows).length(Axis(0, 1, rows), count - 1)
    assert rows.has(symbols.FloorDiv)
    longest = max(rows.subs(length, value) for value in range(100, 257))
    assert longest > rows.subs(length, 256)
    assert longest <= TileSizes(Sizes({length: (100, 256)}), torch.fx.Graph()).most(rows) <= longest + 4


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("shape", [(8, 32, 32), (1, 1, 8192)])
@pytest.mark.parametrize("bits", [torch.int32, torch.int16, torch.int64])
def test_a_view_as_another_type_is_tiled_only_where_its_elements_stay_whole(shape, bits):
    def program(x):
        inner = x.sin().cos().tanh().exp().sin().cos().tanh().exp()
        return [(inner.view(bits) & -256).view(x.dtype).sin().cos().tanh().exp().sum()]

    x = torch.randn(shape)
    offered = tiling.candidates(make_fx(program, tracing_mode="fake")(x), 1, size_of)
    built = [candidate.build() for candidate in offered]
    views = [len(each.graph.find_nodes(op="call_function", target=aten.view.dtype)) for each in built]
    assert (max(views) > 2) == (shape[0] > 1)
    for each in built:
        torch.testing.assert_close(each(x), program(x))
