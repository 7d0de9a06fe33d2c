"""Notices the accelerators that we cannot time, other than ROCm. It never imports torch."""

import sys

# These say whether they are in use, and asking does not start them.
_LAZILY_STARTED = ("torch.xpu", "torch.mtia", "torch.npu", "torch.hpu")


def is_built_for_another() -> bool:
    """Whether this torch is made for such an accelerator, so that its first use is worth looking for."""
    core = sys.modules.get("torch._C")
    return getattr(core, "_has_xpu", False) or getattr(core, "_has_mps", False)


def is_another_in_use() -> bool:
    for name in _LAZILY_STARTED:
        is_initialized = getattr(sys.modules.get(name), "is_initialized", None)
        if is_initialized and is_initialized():
            return True
    # MPS has no such flag, so we look for a tensor on it. torch may still be half imported.
    is_available = getattr(sys.modules.get("torch.backends.mps"), "is_available", None)
    allocated = getattr(sys.modules.get("torch.mps"), "current_allocated_memory", None)
    return bool(is_available and allocated and is_available() and allocated())
