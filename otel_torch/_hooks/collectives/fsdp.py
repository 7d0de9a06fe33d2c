"""Which layer FSDP2 is communicating for. With prefetching that is not the one that is running."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_torch._common import compiling
from otel_torch._common.attributes import clean_text
from otel_torch._common.compiling import never_compile
from otel_torch._common.faults import report_fault
from otel_torch._hooks.patches import Patches
from otel_torch._hooks.wrappers import class_name, unwrap

_WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")


class Layer(NamedTuple):
    path: str | None  # None for the root
    class_name: str


class _Serving(threading.local):
    layer: Layer | None = None


serving = _Serving()


def install(patches: Patches) -> None:
    def patch(module: Any) -> None:
        for method in ("unshard", "post_backward"):
            patches.wrap(module.FSDPParamGroup, method, _naming_its_layer)

    patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", patch)


def _naming_its_layer(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiling.is_dynamo_compiling():
            return method(parameters, *args, **kwargs)
        outer, serving.layer = serving.layer, _layer_of(parameters)
        try:
            return method(parameters, *args, **kwargs)
        finally:
            serving.layer = outer

    return wrapper


@never_compile
def _layer_of(parameters: Any) -> Layer | None:
    try:
        kind: type = type(unwrap(parameters.modules[0]))
        return _layer(parameters._module_fqn or "", kind)
    except Exception:
        report_fault("naming an FSDP layer")
        return None


@functools.lru_cache(maxsize=4096)
def _layer(paths: str, kind: type) -> Layer:
    """Modules that were sharded as one have their paths joined by commas."""
    plain = (".".join(n for n in path.split(".") if n not in _WRAPPER_NAMES) for path in paths.split(", "))
    return Layer(clean_text(", ".join(plain)) or None, class_name(kind))
