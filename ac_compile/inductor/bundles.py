"""Compiles many of Inductor's C++ kernels as one file.

Each loop is a kernel of its own, so that its buffers can be freed, and Inductor makes each kernel a file.
Nearly all of g++'s time on one goes on the headers: 30 kernels took 51 s apart, and 3 s together.

Inductor binds one function to a file. So a bundle's function takes a kernel's number, and enough arguments of
each type for any of them. A Python function under the kernel's old name fills in those that it does not use.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator

MOST_KERNELS = 48
"""In one file. By then they take as long as the headers, and further files can compile in parallel."""
_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"
_POINTER = "void*"
# A kernel with more in its file, such as a matmul template, stays apart.
_KERNEL = re.compile(
    rf"^(?P<name>\w+) = async_compile\.cpp_pybinding\((?P<types>\[.*\]), r'''\n{re.escape(_HEADER)}\n"
    r"""extern "C" +void +kernel(?P<rest>\((?:(?!#include|''').*\n)+)'''\)$""",
    re.MULTILINE,
)


def bundled(source: str) -> str:
    """The same generated module, with fewer files to compile."""
    kernels = list(_KERNEL.finditer(source))
    groups = (kernels[start : start + MOST_KERNELS] for start in range(0, len(kernels), MOST_KERNELS))
    bundles = {group[0]["name"]: "\n".join(_bundle(group)) for group in groups}
    return _KERNEL.sub(lambda kernel: bundles.get(kernel["name"], ""), source)


def _bundle(kernels: list[re.Match[str]]) -> Iterator[str]:
    signatures = [ast.literal_eval(kernel["types"]) for kernel in kernels]
    taken = list(map(_slots, signatures))
    kinds = {slot: kind for slots in taken for slot, kind in slots.items()}
    name = f"bundle_of_{kernels[0]['name']}"

    yield f"{name} = async_compile.cpp_pybinding({['int64_t', *kinds.values()]}, r'''\n{_HEADER}"
    yield from (f'extern "C" void kernel{number}{kernel["rest"]}' for number, kernel in enumerate(kernels))
    yield f'extern "C" void kernel(int64_t number, {", ".join(f"{kinds[s]} {s}" for s in kinds)}) {{'
    for number, (types, slots) in enumerate(zip(signatures, taken, strict=True)):
        cast = ", ".join(f"({kind}){slot}" for kind, slot in zip(types, slots, strict=True))
        yield f"    if (number == {number}) return kernel{number}({cast});"
    yield "}\n''')"
    for number, (kernel, slots) in enumerate(zip(kernels, taken, strict=True)):
        # Every kernel writes a tensor, so it has a first one to pass again.
        unused = {_POINTER: "void0", "float": "0.0"}
        passed = (slot if slot in slots else unused.get(kind, "0") for slot, kind in kinds.items())
        yield f"def {kernel['name']}({', '.join(slots)}): {name}({number}, {', '.join(passed)})"


def _slots(types: list[str]) -> dict[str, str]:
    """For each of a kernel's parameters, the name and type of the bundle's that carries it."""
    used: Counter[str] = Counter()
    slots = {}
    for given in types:
        kind = _POINTER if given.endswith("*") else given.removeprefix("const ")
        slots[f"{kind.rstrip('*')}{used[kind]}"] = kind
        used[kind] += 1
    return slots
