"""Reading a Transformers config, and refusing one that no model has before anything is built from it."""

from __future__ import annotations

import difflib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from ..plan import format_bytes
from .adapters import Tuning
from .config_limits import MOST_FILE_BYTES, PastLimit, check_numbers

USE_A_FUNCTION = "Write a function that returns the model and its inputs, and pass package.module:function."


def read_config(place: str) -> Any:
    """`place` is a folder, a file or a name on the hub."""
    _check_place(place)
    fields = _checked(place, _read_file(place)) if os.path.exists(place) else None
    try:
        import transformers
    except ImportError:
        raise ValueError(
            f"Planning {place!r} needs the transformers package. Run: pip install 'transformers>=5'"
        ) from None
    try:
        fields = (
            _checked(place, transformers.PretrainedConfig.get_config_dict(place)[0])
            if fields is None
            else fields
        )
    except OSError as error:
        remedy = "Check the name, log in if the model is gated, or give a config file."
        raise ValueError(f"Cannot read the config of {place!r}: {one_line(error)} {remedy}") from error
    _check_kind(place, fields, list(transformers.CONFIG_MAPPING))
    # Only from a file does Transformers read all that it writes, such as an infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise _refusal(place, one_line(error)) from error


def quantization_of(config: Any) -> tuple[Tuning, list[str]]:
    """With notes on whatever is only nearly so."""
    if not isinstance(fields := getattr(config, "quantization_config", None), dict) or not fields:
        return Tuning(), []
    if fields.get("load_in_4bit") or fields.get("_load_in_4bit"):
        return Tuning(quantize="nf4", quantizes_scales=bool(fields.get("bnb_4bit_use_double_quant"))), []
    if fields.get("load_in_8bit") or fields.get("_load_in_8bit"):
        return Tuning(quantize="int8"), []
    method, bits = fields.get("quant_method"), fields.get("bits")
    if method == "mxfp4":
        return Tuning(), [
            "the config's mxfp4 weights are counted unpacked, as they are in training: Transformers has no "
            "backward for them, and trains such a model only with Mxfp4Config(dequantize=True)"
        ]
    if nearest := "nf4" if bits == 4 else "int8" if bits == 8 else None:
        return Tuning(quantize=nearest), [
            f"the config's {bits}-bit {method!r} weights are counted as {nearest}"
        ]
    return Tuning(), [
        f"the config's quantization, {method!r}, is not known: its weights are counted at full size"
    ]


def one_line(error: Exception) -> str:
    """Transformers' messages run to paragraphs, of which the first sentence has the cause."""
    words = " ".join(str(error).split()) or type(error).__name__
    return re.split(r"(?<=\.) (?=[A-Z])", words)[0].rstrip(".") + "."


def _check_place(place: str) -> None:
    if os.path.isdir(place) and not os.path.isfile(os.path.join(place, "config.json")):
        raise ValueError(
            f"The folder {place!r} has no config.json. Give a model's folder, or its config file."
        )
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", place) and not place.endswith((".json", ".py"))
    if not is_name and not os.path.exists(place):
        raise ValueError(
            f"{place!r} does not exist. Give a Transformers name such as org/model, a folder, a config file, "
            "or package.module:function."
        )
    if place.endswith(".py"):
        raise ValueError(f"{place!r} names no function. Write {place}:function.")


def _read_file(place: str) -> object:
    path = Path(place, "config.json") if os.path.isdir(place) else Path(place)
    with path.open("rb") as file:
        text = file.read(MOST_FILE_BYTES + 1)
    if len(text) > MOST_FILE_BYTES:
        raise _refusal(place, f"it is larger than {format_bytes(MOST_FILE_BYTES)}.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _refusal(place, f"it is not a valid JSON file: {one_line(error)}") from error


def _checked(place: str, fields: object) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise _refusal(place, f"it holds a {type(fields).__name__}, and not an object.")
    try:
        check_numbers(fields)
    except PastLimit as error:
        raise ValueError(f"Cannot read the config of {place!r}: {error}") from None
    _check_architectures(place, fields)
    return fields


def _check_architectures(place: str, fields: dict[str, Any]) -> None:
    names = fields.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        listed = json.dumps([names if isinstance(names, str) else "LlamaForCausalLM"])
        raise _refusal(place, f"architectures is {names!r}, and not a list of names.", f"Write {listed}.")
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _check_architectures(place, value)


def _check_kind(place: str, fields: dict[str, Any], known: list[str]) -> None:
    if (kind := fields.get("model_type")) in known:
        return
    if "auto_map" in fields:
        raise _refusal(place, "it needs code of its own, which is not run here.", USE_A_FUNCTION)
    if kind is None:
        raise _refusal(place, "Unrecognized model: it has no model_type.")
    near = [f"Did you mean {name!r}? " for name in difflib.get_close_matches(str(kind).lower(), known, 1)]
    remedy = f"{''.join(near)}If the model is new, upgrade Transformers."
    raise _refusal(place, f"its model_type {kind!r} is not known to Transformers.", remedy)


def _refusal(
    place: str, cause: str, remedy: str = "Give the config.json that Transformers saved."
) -> ValueError:
    return ValueError(f"Cannot read the config of {place!r}: {cause} {remedy}")
