import pytest
import torch
from eager_checks import leaves, watch_backward
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy

from ac_compile import checkpoint, list_operators, recompute

pytestmark = pytest.mark.assumption
aten = torch.ops.aten


def block(x, w):
    return (x @ w).exp().sin()


def repeats(policy):
    x, w = leaves()
    counts = watch_backward(checkpoint(block, x, w, policy_fn=policy)).counts
    return counts["mm"] - 2, counts["exp"]  # The gradients take two matmuls.


@pytest.mark.parametrize(
    "entry",
    [aten.mm.default, aten.mm, "aten.mm.default", "aten.mm", "mm", "aten::mm", "torch.ops.aten.mm.default"],
    ids=repr,
)
def test_ways_to_name_an_operator(entry):
    assert repeats([entry]) == repeats(entry) == (0, 1)


def test_an_empty_list_keeps_nothing_and_none_keeps_matmuls():
    assert repeats([]) == (1, 1)
    assert repeats(None) == (0, 1)


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        (True, False),
        (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE),
        (CheckpointPolicy.PREFER_SAVE, CheckpointPolicy.PREFER_RECOMPUTE),
    ],
)
def test_answers(yes, no):
    assert repeats(lambda op, *args, **kwargs: yes if op is aten.exp.default else no) == (0, 0)
    assert repeats(lambda op, *args, **kwargs: no) == (1, 1)


def test_keeping_a_view_keeps_its_base():
    y = checkpoint(lambda x: x.exp().t().sin(), leaves()[0], policy_fn=["t"])
    assert watch_backward(y).counts["exp"] == 1  # Saved by exp itself, before the view was taken.
    y = checkpoint(lambda x: x.abs().t().sin(), leaves()[0], policy_fn=["t"])
    assert watch_backward(y).counts["abs"] == 0


def test_the_default_keeps_attention_kernels(device):
    @torch.library.custom_op("xformers_flash::flash_fwd", mutates_args=())
    def flash_fwd(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    def attend(x):
        return (F.scaled_dot_product_attention(x, x, x) * flash_fwd(x.detach())).sin()

    x = torch.randn(1, 2, 8, 16, device=device, requires_grad=True)

    def kernels(policy):
        counts = watch_backward(checkpoint(attend, x, policy_fn=policy)).counts
        return [
            name for name in counts if ("attention" in name or "flash" in name) and "backward" not in name
        ]

    assert (len(kernels(None)), len(kernels([]))) == (0, 2)


def test_list_operators_gives_what_the_policy_is_asked():
    def function(x, *, w):
        return block(x, w).sum(0, keepdim=True, dtype=torch.float64).t()

    x, w = leaves()
    asked = []
    checkpoint(function, x, w=w, policy_fn=lambda *args, **kwargs: bool(asked.append((args, kwargs))))
    listed = list_operators(function, x, w=w)
    assert listed == [
        aten.mm.default,
        aten.exp.default,
        aten.sin.default,
        aten.sum.dim_IntList,
        aten.t.default,
    ]
    assert [args[0] for args, _ in asked] == listed
    assert asked[0][0][2] is w
    assert asked[3][1] == {"dtype": torch.float64}


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (["aten.adm"], ValueError, r"no operator named 'aten.adm'. The nearest are: .*aten\.addmm"),
        (["aten.mm.defualt"], ValueError, r"nearest are: aten\.mm\.default"),
        (["sofmax"], ValueError, r"nearest are: aten\.softmax"),
        ([torch.mm], TypeError, "is not an operator"),
        (3, TypeError, "3 is not a policy"),
        (lambda op, *args: None, ValueError, "answered None for aten.mm.default"),
    ],
)
def test_bad_policies(policy, error, message):
    with pytest.raises(error, match=message):
        repeats(policy)


def test_an_operator_that_no_policy_can_see_gets_a_warning():
    with pytest.warns(UserWarning, match="Keeping 'aten.matmul' has no effect"):
        recompute(["aten.matmul"])


@pytest.mark.parametrize("tool", [checkpoint, list_operators])
def test_a_result_in_place_of_a_function(tool):
    with pytest.raises(TypeError, match="Expected a function but got a Tensor"):
        tool(block(*leaves()))
