"""Notices that a compiled model's submodules are training without it, so that no budget applies."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import nn

from ..eager import dispatch
from ..segments import dynamo
from .step import current


class Lookout:
    """Hears of each submodule's calls until the model's own first. One call may be part of setting up."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._called = type(model).__name__, set[str]()
        self._posts: list[_Post] = []
        for path, part in model.named_modules():
            if path and isinstance(dynamo.redirection(part), _Post | None):
                self._posts.append(post := _Post(self, part, path))
                dynamo.set_redirection(part, post)

    def dismiss(self) -> None:
        posts, self._posts = self._posts, []
        for post in posts:
            if (part := post.part()) is not None and dynamo.redirection(part) is post:
                dynamo.set_redirection(part, None)

    @dispatch.runs_uncompiled
    def hear(self, path: str) -> None:
        if not torch.is_grad_enabled() or current.get() is not None:
            return
        if path in self._called:
            self.dismiss()
            warnings.warn(
                f"{self._model}.{path} is being called, but the {self._model} that has the budget is not, "
                "so no budget applies. Compile the function that returns the loss instead: "
                "step = ac_compile.compile(step, budget).",
                stacklevel=2,
            )
        self._called.add(path)


class _Post:
    def __init__(self, lookout: Lookout, part: nn.Module, path: str) -> None:
        self.lookout, self.part, self.path = lookout, weakref.ref(part), path

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.lookout.hear(self.path)
        return dynamo.call_with_hooks(self.part(), args, kwargs)  # type: ignore[arg-type]
