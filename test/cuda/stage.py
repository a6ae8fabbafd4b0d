"""An H100 that computes nothing. Fake tensors go through torch.compile, and its code then runs on them.

Triton's kernels are generated, but not compiled or launched. Everything around them is Inductor's own Python,
so it allocates and frees as it would on the device. `Tally` counts that by watching the storages die, and so
shares nothing with our read-back. Times, results and libraries' scratch space cannot be seen.

`build` changes torch for good, and is for the process that `backstage` starts.
"""

import gc
import warnings
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile, config, output_code
from torch._inductor.fx_passes import joint_graph
from torch._prims import rng_prims
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import _triton
from torch.utils._pytree import tree_leaves

from ac_compile.cost import scratch
from ac_compile.eager import snapshot, tensors
from ac_compile.inductor import loops
from ac_compile.integrations import masks
from ac_compile.offload import pool
from ac_compile.segments.inference import InferenceGraph

aten = torch.ops.aten
GPU, BLOCK = torch.device("cuda", 0), 512
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=81_079 * 2**20,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=2**16,
    L2_cache_size=50 * 2**20,
    warp_size=32,
    is_integrated=False,
    gcnArchName="",
)


class Tally(FakeTensorMode):
    """The bytes in the GPU's live storages, each rounded up to the allocator's smallest block."""

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.live = self.highest = self._depth = 0
        self.operators, self._known = set(), weakref.WeakKeyDictionary()

    def dispatch(self, func, types, args=(), kwargs=None):
        if func is torch.ops.ac_compile.repeat.default:  # Its fake kernel would skip the body.
            with self:
                return loops._repeat._init_fn(*args, **kwargs or {})
        self.operators.add(func.name())
        self._depth += 1  # A fake kernel may be made of others, whose results the real one would not have.
        try:
            result = super().dispatch(func, types, args, kwargs or {})
        finally:
            self._depth -= 1
        for tensor in tree_leaves(result) if not self._depth and func.namespace != "prim" else ():
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._known:
            self._known[storage] = counted = [0]
            self._change(counted, storage.nbytes())
            weakref.finalize(storage, self._change, counted, 0)

    def resize(self, storage, nbytes):
        torch._C.StorageBase.resize_(storage, nbytes)
        if storage in self._known:
            self._change(self._known[storage], nbytes)

    def _change(self, counted, nbytes):
        self.live += (size := -(-nbytes // BLOCK) * BLOCK) - counted[0]
        counted[0] = size
        self.highest = max(self.highest, self.live)

    def peak_of(self, step):
        gc.collect()
        self.highest = before = self.live
        step()
        return self.highest - before


tally = Tally()
sources = []
"""Of the Triton kernels that were generated."""
attention = "flash"
"""Or "cudnn" or "efficient". With a mask, flash gives way to efficient."""
attended = []
"""The devices of the attentions that were traced with those kernels."""
_overrides = torch.library.Library("aten", "IMPL")


def on_gpu(tensor, dtype=torch.bfloat16):
    with tally:
        made = torch.empty(
            tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype, device=GPU
        )
        return (
            torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made
        )


def move_to_gpu(model, dtype=torch.bfloat16):
    """PEFT's adapters stay in float32."""
    named = (*model.named_parameters(), *model.named_buffers())
    moved = {tensor: on_gpu(tensor, tensor.dtype if "lora_" in name else dtype) for name, tensor in named}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table |= {name: moved[tensor] for name, tensor in table.items() if tensor is not None}
    return model


def _attend(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """A CPU build cannot choose among CUDA's kernels. The bias is prepared as torch prepares it."""
    attended.append(query.device.type)
    if attention == "flash" and attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[
            0
        ]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    run = aten._scaled_dot_product_cudnn_attention
    if attention != "cudnn":
        run = aten._scaled_dot_product_efficient_attention
        attn_mask = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
    return run(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def build():
    torch.set_num_threads(1)
    joint_graph.lazy_init(torch.device("cpu"))  # It traces its patterns on real tensors.
    joint_graph.lazy_init = lambda *_: None
    _answer_for_the_driver()
    _run_on_fakes()
    _overrides.impl("scaled_dot_product_attention", _attend, "AutogradCUDA")
    torch._functorch.config.enable_autograd_cache = False  # Its key does not have the choice of attention.
    scratch._measure = lambda *_: scratch.Probe()
    masks._Recipe.pattern = lambda *_: masks.Pattern.CAUSAL  # Fake tokens cannot show that none is padding.
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    config.compile_threads, config.joint_graph_constant_folding = 1, False  # Folding runs real kernels.


@contextmanager
def fakes_as_plain():
    """A step looks only into plain tensors, for what eager code holds and for what can be offloaded."""

    def is_plain(tensor, usual=tensors.is_plain):
        return usual(tensor) or (isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda")

    with (
        mock.patch.object(tensors, "is_plain", is_plain),
        mock.patch.object(snapshot, "is_plain", is_plain),
        mock.patch.object(snapshot, "_seal_snapshots"),
    ):
        yield


@contextmanager
def offloading():
    """Yields the bytes of each copy to the host."""
    copied = []

    def copy(pieces, to_host):
        copied.extend([sum(piece.nbytes for piece in pieces)] * to_host)
        return lambda: None

    with (
        mock.patch.object(pool, "StreamLink", lambda *_: SimpleNamespace(new_page=object, copy=copy)),
        mock.patch.object(torch.UntypedStorage, "resize_", lambda *call: tally.resize(*call), create=True),
    ):
        yield copied


def _answer_for_the_driver():
    state = torch.zeros(16, dtype=torch.uint8)
    answers = {"is_available": True, "is_bf16_supported": True, "is_current_stream_capturing": False}
    answers |= {"get_device_properties": H100, "get_device_capability": (H100.major, H100.minor)}
    answers |= {"device_count": 1, "current_device": 0, "_exchange_device": 0, "_maybe_exchange_device": 0}
    answers |= {
        "get_rng_state": state,
        **dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "synchronize")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, reply := lambda *_, answer=answer, **__: answer)
        if hasattr(CudaInterface, name):
            setattr(CudaInterface, name, staticmethod(reply))
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    _triton.triton_hash_with_backend = lambda: "no GPU"


def _run_on_fakes():
    def generate(_, name, source, **__):
        sources.append(source)
        return SimpleNamespace(run=lambda *_, **__: None)

    def call(graph, inputs, usual=output_code.CompiledFxGraph.__call__):
        with tally:
            return usual(graph, inputs)

    def measure(*call, usual=InferenceGraph._measure):
        """A graph with no backward first runs op by op, and may make tensors from nothing."""
        with tally:
            return usual(*call)

    def draw(_, op, *args, **kwargs):
        with tally:
            return op(*args, **kwargs)

    rng_prims.run_and_save_rng_state.py_impl(Tally)(
        lambda *call, **more: (torch.cuda.get_rng_state(), draw(*call, **more))
    )
    rng_prims.run_with_rng_state.py_impl(Tally)(lambda mode, _, *call, **more: draw(mode, *call, **more))

    def on_fake_storage(view, storage):
        bare = torch.empty(0, dtype=view.dtype, device="meta").set_(
            storage, view.offset, view.shape, view.strides
        )
        return FakeTensor(tally, bare, GPU)

    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=GPU
    )
    guards._reinterpret_tensor = lambda base, shape, strides, offset=0: base.detach().as_strided(
        shape, strides, base.storage_offset() + offset
    )
    tensors.View.on = on_fake_storage
    async_compile.AsyncCompile.triton = generate
    output_code.CompiledFxGraph.__call__ = call
    InferenceGraph._measure = measure
