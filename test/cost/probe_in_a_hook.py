"""Probes an op's backward from a hook, on a device that has an autograd thread of its own, as a GPU does."""

import os
import threading

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ac_compile.cost import scratch
from ac_compile.cost.calls import Call

aten = torch.ops.aten


def empty_strided(shape, strides, dtype=None, **_):
    """The device's tensors have no memory, and its kernels compute nothing."""
    return torch._C._acc.create_empty_tensor(tuple(shape), dtype or torch.float32)


def main():
    _setup_privateuseone_for_python_backend("stand_in")
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("empty_strided", empty_strided, "PrivateUse1")
    kernels.impl(
        "empty.memory_format", lambda shape, **options: empty_strided(shape, (), **options), "PrivateUse1"
    )
    kernels.impl("fill_.Scalar", lambda x, value: x, "PrivateUse1")
    kernels.impl("as_strided", lambda x, shape, *_: empty_strided(shape, (), x.dtype), "PrivateUse1")
    kernels.impl("neg", torch.empty_like, "PrivateUse1")
    scratch.LIMITS["stand_in"] = scratch.LIMITS["cpu"]
    scratch.allocations = lambda run: (run(), {"stand_in": [1]})[1]

    x = torch.empty(8, device="stand_in").requires_grad_()
    y = -x

    def probe(_):
        assert threading.current_thread() is not threading.main_thread()
        found = scratch.probe_roughly(Call.made(aten.neg.default, [x], {}, [y], True), x.device)
        assert found.backward == 1
        print("probed", flush=True)

    y.register_hook(probe)
    y.backward(torch.empty_like(y))
    os._exit(0)  # The device's thread may still hold Python's objects as the interpreter ends.


if __name__ == "__main__":
    main()
