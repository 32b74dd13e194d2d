"""Reads what a graph's key was made of out of torch, for `knobs why`."""

from __future__ import annotations

import os
import pickle
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.inductor.misses import ingredients
from knobs.backends.inductor.surroundings import target
from knobs.backends.kernels.identity import digest, triton_build
from knobs.backends.kernels.key import Key, Use
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.why.ingredients import Ingredients, knob_text, place_of, text_of
from knobs.core.errors import warn_once

_MAX_INPUTS = 500
_SETTINGS = ("cache_key_tag", "cuda_matmul_settings", "deterministic_algorithms_settings", "default_dtype")
_ON_IN_CI = "error_on_custom_op_aliasing"  # torch takes its default from the environment, so it never looks changed.


def describe(kind: str, details: torch.GraphDetails) -> Ingredients:
    """Return the ingredients of a graph's key; only its kind, with a warning, if they cannot be read."""
    try:
        return _describe(kind, details)
    except Exception as error:  # An explanation is not worth a job.
        warn_once("why-graph", f"`knobs why` cannot explain the compile of a graph ({type(error).__name__}: {error}).")
        return ingredients(kind, "")


def _describe(kind: str, details: torch.GraphDetails) -> Ingredients:
    folder = torch.package().__path__[0] + os.sep
    # The program's own function, rather than the wrapper that torch puts around a module.
    code = min(torch.traced_code(), key=lambda each: each.co_filename.startswith(folder), default=None)
    kind = "backward" if details.fx_kwargs.get("is_backward") else kind
    name = f"{kind}:{code.co_name}" if code else kind
    items = Key(Snapshot()).select(Use.GRAPH)
    knobs = [(item, item.source) for item in items if item.source and item.source.origin != "default"]
    options = _changed(details.inductor_config, torch.inductor_config()) | _autograd_options(details)
    options |= {setting: text_of(getattr(details, setting)) for setting in _SETTINGS if hasattr(details, setting)}
    return ingredients(
        name,
        os.path.basename(code.co_filename) if code else "",
        functions={name: digest(f"{details.gm.code}{details.user_defined_triton_source}")},
        signature={str(index): _input(each) for index, each in enumerate(details.example_inputs[:_MAX_INPUTS])},
        options=options,
        chosen=options,
        knobs={item.name: knob_text(item.text) for item, _ in knobs},
        system={
            "target": target(),
            "triton": triton_build(),
            "tools": f"torch {torch.package().__version__} ({details.torch_version.hex()[:12]})",
            **{item.name: knob_text(item.text) for item in items if not item.source},
        },
        places={item.name: place_of(source) for item, source in knobs},
    )


def _changed(values: dict[str, Any], config: Any) -> dict[str, str]:
    """Return, as text, the values that differ from their default in one of torch's `config` modules."""
    defaults = config._config
    return {
        name: text_of(value) for name, value in values.items() if name in defaults and value != defaults[name].default
    }


def _autograd_options(details: torch.GraphDetails) -> dict[str, str]:
    """Return the changed options of AOTAutograd. Inductor's own keys have none."""
    if not hasattr(details, "autograd_config"):
        return {}
    values = pickle.loads(details.autograd_config)  # torch has just made these bytes, in this process.
    values.pop("unlift_effect_tokens", None)  # Inductor turns it on for every trace.
    is_on_as_in_ci = values.pop(_ON_IN_CI, False)
    options = _changed(values, torch.autograd_config())
    if is_on_as_in_ci:
        options[f"{_ON_IN_CI} (which the variable CI turns on)"] = text_of(True)
    return options


def _input(value: Any) -> str:
    """Return a graph's input as text, such as `float32[8, 16] on cuda:0`."""
    if not torch.is_tensor(value):
        return type(value).__name__
    sizes = "nested" if value.is_nested else ", ".join(map(str, value.shape))
    return f"{str(value.dtype).removeprefix('torch.')}[{sizes}] on {value.device}"
