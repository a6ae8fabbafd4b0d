"""`compile(offload=...)`, and the user's own saved-tensor hooks. The allocator is the judge."""

import copy
import errno
import gc
import warnings

import fake_streams
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training_kit import EXACT, ROWS, WIDTH, Block, Stack, rows, train

import ac_compile
from ac_compile.offload import FileLink, HostPool, StreamLink
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
HOST = "64MiB"
OUTPUT = 4 * ROWS * WIDTH
"""Of one block."""
BUDGET = 42 * OUTPUT
"""A block takes 22 of those in its backward, and holds 13 if nothing is repeated."""
COMPILERS = ["eager", "aot_eager"]


@pytest.fixture
def pools(monkeypatch):
    made, init = [], HostPool.__init__
    monkeypatch.setattr(HostPool, "__init__", lambda self, *args: (init(self, *args), made.append(self))[0])
    return made


def offloading(model, compiler="eager", budget=BUDGET, offload=HOST, **options):
    return ac_compile.compile(model, budget, compiler=compiler, tiling=False, offload=offload, **options)


def check(model, batches, compiler, budget=BUDGET, **options):
    """Within the budget, with eager's gradients. Returns the summary."""
    expected = train(copy.deepcopy(model), batches)[1]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*budget")
        peaks, found = train(offloading(model, compiler, budget, **options), batches)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected, **{"rtol": 0, "atol": 0} if compiler == "eager" else {})
    return ac_compile.summary(model)


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", [*COMPILERS, pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_budget_below_the_blocks_inputs_is_met(compiler, device):
    model = Stack(48, dropout=0.1 * (compiler != "inductor")).to(device)
    summary = check(model, [(rows(device),)] * 3, compiler)
    assert summary.offloaded >= 24 and summary.host >= 24 * OUTPUT


def test_gradients_are_bitwise_those_without_offload():
    model, batches = Stack(16, dropout=0.1), [(rows(),)] * 3
    expected = train(ac_compile.compile(copy.deepcopy(model), "1GiB", **EXACT), batches)[1]
    found = train(offloading(model, "aot_eager"), batches)[1]
    assert ac_compile.summary(model).offloaded
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def wide(depth):
    """Its products take far longer than copying their results does."""
    blocks = (nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(depth))
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_copies_take_the_place_of_products_that_would_be_repeated(compiler):
    model, x = wide(8), torch.randn(512, 256)
    budget = int(0.7 * measure_peak(lambda: model(x).sum().backward())) + 2**20

    def flops(loss):
        for _ in range(3):
            model.zero_grad()
            with FlopCounterMode(display=False) as counter:
                loss(x).backward()
        return counter.get_total_flops()

    def loss(x):
        return model(x).sum()

    with_and_without = [flops(offloading(loss, compiler, budget, each)) for each in (HOST, None)]
    assert with_and_without[0] == flops(loss) < with_and_without[1]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_lengths_that_change(compiler):
    counts = 700, 1024, 300, 900, 1000, 650, 1024, 980
    assert check(Stack(40), [(rows(count=count),) for count in counts], compiler).offloaded


def test_with_tiles():
    model, batches = Stack(24), [(rows(count=8192)[None],)] * 2
    expected, budget = train(copy.deepcopy(model), batches)[1], 8 * 9 * OUTPUT
    peaks, found = train(ac_compile.compile(model, budget, compiler="aot_eager", offload=HOST), batches)
    summary = ac_compile.summary(model)
    assert max(peaks) <= budget and summary.tiled and summary.offloaded
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_no_more_host_memory_is_taken_than_was_offered(compiler, pools):
    offered = 30 * OUTPUT
    summary = check(Stack(36), [(rows(),)] * 3, compiler, offload=offered)
    assert 0 < summary.host <= offered and 0 < pools[0]._made * pools[0].host.page <= offered


def test_nothing_is_offloaded_once_it_is_known_to_fit():
    assert check(Stack(), [(rows(),)] * 3, "eager", 2**30).offloaded == 0


class Tangled(Stack):
    """Its blocks save views, one storage twice, their own outputs, and a tensor that all of them share."""

    def forward(self, x):
        shared, skipped, kept = x.cos() * self.blocks[0].down.bias, [], []
        for number, block in enumerate(self.blocks):
            x = block(x, shared)
            skipped += [x] * (number == 2)
            kept += [x.detach()] * (number == 4)
        return (x * skipped[0]).mean() + kept[0].sum()


class Viewing(Block):
    def forward(self, x, shared):
        left, right = self.up(x * shared).chunk(2, dim=1)
        return (x + self.down(torch.cat([left * right, right.T.sin().T], 1))).tanh()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_views_and_shared_storages(compiler, pools):
    model = Tangled(0)
    model.blocks.extend(Viewing() for _ in range(36))
    assert check(model, [(rows(),)] * 3, compiler).offloaded and pools[0].used == 0


def test_what_python_still_holds_is_not_counted_on():
    class Hoarding(Stack):
        def forward(self, x):
            hidden = [x := block(x) for block in self.blocks]
            return x.square().mean() + len(hidden)

    with pytest.raises(ac_compile.BudgetError):
        offloading(Hoarding(48))(rows())


def test_a_write_to_a_saved_tensor_is_an_error_as_in_eager():
    model = Stack(36)
    model.blocks.insert(2, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    model.blocks.insert(3, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)))
    with pytest.raises(RuntimeError, match=r"modified by an in-?place operation"):
        copy.deepcopy(model)(rows()).backward()
    offloading(model, budget=2**30)(rows()).backward()  # On the tape, it is computed again.
    with pytest.raises(RuntimeError, match=r"modified by an in-?place operation"):
        model(rows()).backward()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_write_that_eager_allows_changes_no_repeat(compiler):
    class Overwriting(Stack):
        def forward(self, x):
            for block in self.blocks:
                x, earlier = block(x), x
                earlier.detach().zero_() if earlier.requires_grad else None
            return x.square().mean()

    class Doubling(Block):
        def forward(self, x):
            return super().forward(2 * x) / 2

    model, batches = Overwriting(0), [(rows(),)] * 3
    model.blocks.extend(Doubling() for _ in range(6))
    expected = train(copy.deepcopy(model), batches)[1]
    torch.testing.assert_close(train(offloading(model, compiler, blocks=Doubling), batches)[1], expected)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_retained_graph_goes_back_to_the_host(compiler, pools):
    model, x = Stack(48), rows()
    expected = train(copy.deepcopy(model), [(x,)])[1][0]
    train(offloading(model, compiler), [(x,)] * 2)

    def three_times():
        loss = model(x)
        for retain_graph in (True, True, False):
            model.zero_grad()
            loss.backward(retain_graph=retain_graph)
            torch.testing.assert_close([each.grad for each in model.parameters()], expected)

    assert measure_peak(three_times) < 1.4 * BUDGET and pools[0].used == 0


class Failing(nn.Module):
    when = None

    def forward(self, x):
        if self.when == "forward":
            raise KeyError("failed")
        if self.when == "backward":
            x.register_hook(lambda _: {}["failed"])
        return x


@pytest.mark.parametrize("when", ["forward", "backward", "no backward", "part of a backward"])
def test_a_step_that_does_not_end_leaves_nothing_behind(when, pools):
    model, x = Stack(48), rows()
    model.blocks.insert(20, failing := Failing())
    expected = train(copy.deepcopy(model), [(x,)])[1]
    train(offloading(model), [(x,)] * 2)
    model.zero_grad()

    def unfinished():
        failing.when = when
        try:
            loss = model(x)
            assert pools[0].used > 20 * OUTPUT
            if when == "backward":
                loss.backward()
            elif when == "part of a backward":
                torch.autograd.grad(loss, model.blocks[30].up.weight)
        except KeyError:
            assert when in ("forward", "backward")
        failing.when = None
        model.zero_grad()

    def left_behind():
        unfinished()
        gc.collect()
        torch.empty(BUDGET, dtype=torch.uint8)

    assert measure_peak(left_behind) <= BUDGET + 64 and pools[0].used == 0
    torch.testing.assert_close(train(model, [(x,)])[1], expected, rtol=0, atol=0)


def test_a_gradient_that_is_taken_in_the_forward_is_right_and_is_told_of():
    class Penalized(Stack):
        def forward(self, x):
            loss = super().forward(x := x.clone().requires_grad_())
            return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    model, batches = Penalized(8), [(rows(),)] * 2
    expected = train(copy.deepcopy(model), batches)[1]
    torch.testing.assert_close(train(offloading(model, budget=2**30), batches)[1], expected)


def fill_the_disk(monkeypatch, room):
    copy_out = FileLink._copy

    def until_full(self, buffers, to_host):
        if to_host and any(position + len(buffer) > room for position, buffer in buffers):
            raise OSError(errno.ENOSPC, "No space left on device")
        copy_out(self, buffers, to_host)

    monkeypatch.setattr(FileLink, "_copy", until_full)


def exhaust_pinned_memory(monkeypatch, room):
    fake_streams.install(monkeypatch)
    new_page, made = StreamLink.new_page, []

    def until_refused(self):
        if sum(made) >= room:
            raise RuntimeError("CUDA error: out of memory")
        made.append((page := new_page(self)).nbytes())
        return page

    monkeypatch.setattr(StreamLink, "new_page", until_refused)


@pytest.mark.parametrize("run_out", [fill_the_disk, exhaust_pinned_memory])
def test_when_the_host_runs_out_later_steps_recompute(run_out, monkeypatch):
    run_out(monkeypatch, 12 * 2**20)
    model, x = wide(12), torch.randn(1024, 256)
    budget, loss = 44 * 2**20, lambda x: model(x).square().mean()
    expected = torch.autograd.grad(loss(x), [*model.parameters()])
    ours, peaks = offloading(loss, budget=budget, offload="1GiB"), []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(4):
            model.zero_grad()
            peaks.append(measure_peak(lambda: ours(x).backward()))
            torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected, rtol=0, atol=0)
    told = [str(each.message) for each in heard]
    assert any("of the 1.0 GiB that it was offered" in each for each in told)
    assert max(peaks[2:]) <= budget and (max(peaks) <= budget or any("budget" in each for each in told))


def test_tensors_that_cannot_be_read_back_are_a_clear_error(pools):
    loss = offloading(Stack(48))(rows())
    pools[0].link._file.truncate(0)
    with pytest.raises(RuntimeError, match=r"offloaded, and cannot read them: the file ended early.*Check"):
        loss.backward()


WAITS = ["before copying out", "after copying out", "before copying back", "after copying back"]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_streams_that_copy_as_late_as_they_may(compiler, monkeypatch):
    streams = fake_streams.install(monkeypatch)
    assert check(Stack(40), [(rows(),)] * 3, compiler).offloaded and streams.copies and not streams.waiting


@pytest.mark.parametrize("skipped", WAITS)
def test_each_wait_is_needed(skipped, monkeypatch):
    fake_streams.install(monkeypatch, [skipped])
    with pytest.raises(AssertionError, match=r"not equal|has been freed"):
        check(Stack(8), [(rows(),)], "eager", 2**30)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_refusal_says_how_much_offload_would_help(compiler):
    model, x = Stack(24), rows()
    with pytest.raises(ac_compile.BudgetError, match=r'with offload="(.*)" of host memory') as refusal:
        offloading(model, compiler, OUTPUT, None, blocks=Block)(x)
    advised = str(refusal.value).split('offload="')[1].split('"')[0]
    with pytest.raises(ac_compile.BudgetError, match="on the host") as lower:
        offloading(model, compiler, OUTPUT, advised, blocks=Block)(x)
    assert lower.value.floor < 0.95 * refusal.value.floor and "with offload=" not in str(lower.value)
    assert (
        max(train(offloading(model, compiler, lower.value.floor, advised, blocks=Block), [(x,)] * 2)[0])
        <= lower.value.floor
    )


class Mixing(Block):
    """Like attention, it keeps a loop from running the whole model on a few rows at a time."""

    def forward(self, x):
        return super().forward(x.flip(1))


def test_a_refusal_with_offload_gives_the_floor_of_its_tiled_blocks():
    model, batch = Stack(12), rows(count=8192)[None]
    model.blocks = nn.ModuleList(Mixing() for _ in model.blocks)
    with pytest.raises(ac_compile.BudgetError, match="on the host") as refusal:
        ac_compile.compile(model, OUTPUT, compiler="aot_eager", offload=HOST)(batch)
    assert refusal.value.floor < 12 * batch.nbytes


@pytest.mark.parametrize(
    ("given", "error"),
    [(True, TypeError), (64, ValueError), ("50%", ValueError), ("auto", ValueError), ([1], TypeError)],
)
def test_offload_is_a_size(given, error):
    with pytest.raises(error, match=r'offload=.* is not an amount of host memory.*"64GiB"'):
        ac_compile.compile(Stack(), "1GiB", offload=given)


def test_offload_needs_a_budget_and_no_cuda_graphs():
    with pytest.raises(ValueError, match="no budget to meet"):
        ac_compile.compile(Stack(), offload=HOST)
    with pytest.warns(UserWarning, match="offload= is ignored, as CUDA graphs"):
        ac_compile.compile(Stack(), "1GiB", offload=HOST, mode="reduce-overhead")


def to_numpy():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().numpy().copy(), torch.tensor)


def halved():
    """What these hooks keep is on the device."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float())


class Hooked(nn.Module):
    def __init__(self, model, hooks):
        super().__init__()
        self.model, self.hooks = model, hooks

    def forward(self, x):
        with self.hooks():
            return self.model(x)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_users_own_offload_saves_as_much_as_in_eager(compiler):
    model, batches = Stack(48), [(rows(),)] * 3
    usual, expected = train(Hooked(copy.deepcopy(model), to_numpy), batches)
    budget = int(1.5 * max(usual))
    assert budget < 48 * OUTPUT
    ac_compile.compile(model, budget, compiler=compiler, tiling=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*budget")
        peaks, found = train(Hooked(model, to_numpy), batches)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("hooks", [halved, torch.autograd.graph.save_on_cpu])
def test_hooks_that_leave_tensors_on_the_device_are_not_counted_on(hooks, compiler, monkeypatch):
    monkeypatch.setattr("ac_compile.segments.sections.LEAST_SHARED", 40)
    model = ac_compile.compile(Stack(48), 36 * OUTPUT, compiler=compiler, tiling=False)
    with pytest.raises(ac_compile.BudgetError):
        train(Hooked(model, hooks), [(rows(),)] * 2)


def test_a_checkpoint_around_the_step_is_not_taken_for_offload():
    model = ac_compile.compile(Stack(48), 36 * OUTPUT, compiler="eager")
    with pytest.raises(ac_compile.BudgetError):
        checkpoint(model, rows(), use_reentrant=False)
