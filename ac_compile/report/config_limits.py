"""Refusing a config that no model has, before Transformers spends hours or gigabytes on it."""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.nn.modules import module as modules


class PastLimit(Exception):
    """Its message is the cause, and then the remedy."""


class Limit(NamedTuple):
    keys: str
    most: float
    least: int = 0


# The first that matches a key holds. Each is several times what the largest published models have.
LIMITS = (
    Limit(r"num_hidden_layers|n_layers?|(num_)?((en|de)coder_)?layers", 1024, least=1),
    Limit(r"(.*_)?(layers|depths?|blocks|stages|repeats)(_per_.*)?|block_sizes", 1024),
    Limit(r"hidden_size|d_model|n_embd|vocab_size", 2**22, least=1),
    Limit(r"intermediate_size|num_attention_heads|num_key_value_heads|n_head", 2**20, least=1),
    Limit(r"head_dim", 2**20),
    Limit(r"(.*_)?experts", 2**14),
    Limit(r"(.*_)?(labels|classes)", 2**18),
    Limit(r"image_size", 2**14),
)
MOST_OF_ANY_INTEGER = 2**25
MOST_ENTRIES, MOST_NESTING, MOST_FILE_BYTES = 2**18, 32, 2**26
MOST_REGISTERED = 2**15
"""Modules and parameters together. Counts that are each within their limit may still multiply."""
MOST_CALLS = 2**23
"""Of functions, as a model is built. Some fill a table in Python, with an entry for each pair of patches."""
# These size nothing, and published configs have them at 10**30.
_NOT_A_SIZE = re.compile(r"(.*_)?(theta|base|seed|scale|factor|temperature|max_length|param(eter)?s)")
# The keys of these are the user's own words, which may be "layers" or "depth".
_VOCABULARY = re.compile(r".*(2|_to_)id")
_NOT_A_COUNT = re.compile(r"size|dim|channel|position|emb|token|length|window|width|head|rope|theta|^d_|ctx")


class _Number(NamedTuple):
    path: str
    key: str
    value: int | float


def check_numbers(fields: dict[str, Any]) -> None:
    for number in _numbers(fields):
        limit = _limit_of(number)
        # Deeper in, a zero may be an index, or mean that a part is left out.
        is_a_setting = re.fullmatch(r"(\w+_config\.)*\w+", number.path)
        least = limit.least if limit.least and is_a_setting else -limit.most
        if limit.most < math.inf and not least <= number.value <= limit.most:
            raise PastLimit(
                f"{number.path} is {number.value}. Give a number from {limit.least} to {limit.most:,}."
            )


@contextmanager
def building_within_limits(fields: dict[str, Any]) -> Iterator[None]:
    """Stops a model that is being built from these fields once it is plainly too large."""
    registered, calls = itertools.count(1), itertools.count(1)

    def count_registration(*_: object) -> None:
        if next(registered) > MOST_REGISTERED:
            counts = (each for each in _numbers(fields) if not _NOT_A_COUNT.search(each.key))
            raise PastLimit(f"it has more than {MOST_REGISTERED:,} modules and parameters. {_remedy(counts)}")

    def count_call(_frame: object, event: str, _argument: object) -> None:
        if event.endswith("call") and next(calls) > MOST_CALLS:
            raise PastLimit(f"that takes more than {MOST_CALLS:,} calls. {_remedy(_numbers(fields))}")

    with ExitStack() as stack:
        stack.enter_context(modules.register_module_module_registration_hook(count_registration))
        stack.enter_context(modules.register_module_parameter_registration_hook(count_registration))
        if sys.getprofile() is None:  # A thread has one at most.
            stack.callback(sys.setprofile, None)
            sys.setprofile(count_call)
        yield


def _limit_of(number: _Number) -> Limit:
    named = (limit for limit in LIMITS if re.fullmatch(limit.keys, number.key))
    is_free = isinstance(number.value, float) or _NOT_A_SIZE.fullmatch(number.key)
    return next(named, Limit(number.key, math.inf if is_free else MOST_OF_ANY_INTEGER))


def _remedy(suspects: Iterable[_Number]) -> str:
    largest = sorted((each for each in suspects if each.key and each.value > 1), key=lambda each: -each.value)
    listed = ", ".join(f"{each.path} is {each.value}" for each in largest[:3])
    return f"Lower the numbers that make it so large{f': {listed}' if listed else ''}."


def _numbers(value: Any, path: str = "", key: str = "", nesting: int = 0) -> Iterator[_Number]:
    """A list's numbers go by the list's key."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        yield _Number(path, key, value)
    if not isinstance(value, dict | list):
        return
    if len(value) > MOST_ENTRIES:
        raise PastLimit(f"{path or 'it'} has {len(value):,} entries. Give at most {MOST_ENTRIES:,}.")
    if nesting > MOST_NESTING:
        raise PastLimit(f"{path} is nested {nesting} deep. Give at most {MOST_NESTING} levels.")
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from _numbers(item, f"{path}[{place}]", key, nesting + 1)
    else:
        for name, item in value.items():
            inner_key = "" if _VOCABULARY.fullmatch(key) else str(name)
            yield from _numbers(item, f"{path}.{name}" if path else str(name), inner_key, nesting + 1)
