"""Comparing a compiled step with the same step in eager."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..api import backend as our_backend
from ..inductor import calling
from ..joint import leaves
from .steps import fresh_caller, isolated, module_of, run_backward


def assert_matches_eager(
    function: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **compile_options: Any,
) -> None:
    """Runs a step in eager and compiled, from one seed, and compares outputs, inputs, buffers and gradients.

    Args:
        function: Pass a module, or its method, to have its parameters checked. It is left unchanged.
        *args: Its arguments.
        kwargs: Its keyword arguments.
        backend: By default, `ac_compile.backend()`.
        rtol: As for `torch.testing.assert_close`.
        atol: The same.
        **compile_options: For `torch.compile`.

    Raises:
        AssertionError: If anything differs, or no output requires grad.

    Example:
        >>> backend = ac_compile.backend("min", compiler="aot_eager")
        >>> ac_compile.testing.assert_matches_eager(torch.nn.Linear(8, 8), torch.randn(4, 8), backend=backend)
    """
    compiled = torch.compile(fresh_caller(function), backend=backend or our_backend(), **compile_options)
    expected = _observe(function, function, (args, dict(kwargs or {})))
    with calling.eager_draws():
        found = _observe(compiled, function, (args, dict(kwargs or {})))
    if (rtol is None) != (atol is None):
        rtol, atol = rtol or 0.0, atol or 0.0
    problems = [f"{label} exists on one side only" for label in sorted(expected.keys() ^ found.keys())]
    for label in filter(found.__contains__, expected):
        try:
            torch.testing.assert_close(found[label], expected[label], rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            problems.append(f"{label}: {' '.join(str(error).split())}")
    if problems:
        raise AssertionError("The compiled step differs from eager:\n" + "\n".join(problems))


def _observe(run: Callable[..., Any], function: Callable[..., Any], inputs: Any) -> dict[str, Any]:
    module = module_of(function)
    with isolated(function, inputs) as (args, kwargs):
        outputs = run(*args, **kwargs)
        if not run_backward(outputs):
            raise AssertionError(
                "No output requires grad, so there is no gradient to compare. Does an input?"
            )
        tensors = {
            f"input {i}": x for i, x in enumerate(leaves((args, kwargs))) if isinstance(x, torch.Tensor)
        }
        seen = {f"output {i}": out for i, out in enumerate(leaves(outputs))} | tensors
        seen |= {f"buffer {name}": buffer for name, buffer in module.named_buffers()}
        for name, tensor in (tensors | dict(module.named_parameters())).items():
            if tensor.requires_grad:  # A compiled graph may give zeros where eager gives no gradient.
                seen[f"gradient of {name}"] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        return {
            label: value.detach().clone() if isinstance(value, torch.Tensor) else value
            for label, value in seen.items()
            if isinstance(value, (torch.Tensor, int, float))
        }
