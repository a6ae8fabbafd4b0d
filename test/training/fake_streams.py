"""CUDA's streams, at their worst: a copy runs as late as it can, and memory is poisoned until then."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from ac_compile.eager import tensors
from ac_compile.offload import links, pool

POISON = 0xFF  # Four of these are a NaN.


class Streams:
    """A side stream and a compute stream. `skipped` names the waits that do nothing."""

    def __init__(self, skipped=()):
        self.skipped, self.copies = skipped, 0
        self.waiting, self.has_waited = [], False

    def wait_stream(self, compute):
        self.has_waited = True

    def copy(self, target, source):
        """Unless it has waited for the compute stream, kernels are still writing to the device's memory."""
        kind = "out" if getattr(target.untyped_storage(), "is_page", False) else "back"
        is_early = not self.has_waited or f"before copying {kind}" in self.skipped
        if kind == "back":
            target.fill_(POISON)
        self.waiting.append(
            (kind, is_early, *((x.untyped_storage(), tensors.View.of(x)) for x in (target, source)))
        )
        self.copies += 1

    def record_event(self):
        self.has_waited = False
        return SimpleNamespace(copies=self.copies, kind=self.waiting[-1][0] if self.waiting else "")

    def wait_event(self, event):
        if f"after copying {event.kind}" in self.skipped:
            return
        while self.copies - len(self.waiting) < event.copies:
            _, is_early, (target, written), (source, read) = self.waiting.pop(0)
            with tensors.unseen():
                assert target.nbytes(), "a copy writes to memory that has been freed"
                if is_early or not source.nbytes():
                    written.on(target).fill_(POISON)
                else:
                    written.on(target).copy_(read.on(source))


def install(monkeypatch, skipped=()):
    """A CPU then offloads through `StreamLink`. NumPy's memory stands for the host's."""
    streams = Streams(skipped)

    def pinned(nbytes, pin_memory, **_):
        assert pin_memory and nbytes.bit_count() == 1
        page = torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)
        page.untyped_storage().is_page = True
        return page

    @contextmanager
    def on_side(_):
        def later(target, source, non_blocking):
            assert non_blocking
            streams.copy(target, source)

        with monkeypatch.context() as patched:
            patched.setattr(torch.Tensor, "copy_", later)
            yield

    cuda = SimpleNamespace(Stream=lambda _: streams, current_stream=lambda _: streams, stream=on_side)
    monkeypatch.setattr(links, "torch", SimpleNamespace(cuda=cuda, empty=pinned, uint8=torch.uint8))
    monkeypatch.setattr(pool, "FileLink", lambda page: links.StreamLink(torch.device("cpu"), page))
    return streams
