"""A model's outline, with like blocks folded, and its parameter counts.

It is not `repr`, which runs the model's own code and may print a tensor.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\D*)", re.DOTALL)


class Count(NamedTuple):
    total: int
    trainable: int

    def __str__(self) -> str:
        if self.trainable == self.total:
            return f"{self.total:,}"
        return f"{self.total:,}, {self.trainable:,} trainable" if self.trainable else f"{self.total:,} frozen"


class Sizes:
    """Counts whole parameters, however they are sharded, and a shared one once."""

    def __init__(self, model: nn.Module) -> None:
        # A DTensor knows its whole size. FSDP1's parameters have only their shard's.
        self._whole: dict[int, int] = {}
        for module in model.modules():
            flat = getattr(vars(module).get("_handle"), "flat_param", None)
            if flat is not None:
                self._whole[id(flat)] = sum(flat._numels)
                self._whole.update(zip(map(id, flat._params or ()), flat._numels, strict=False))

    def count(self, module: nn.Module) -> Count:
        total = trainable = 0
        for parameter in module.parameters():
            if not nn.parameter.is_lazy(parameter):
                size = self._whole.get(id(parameter)) or parameter.numel()
                total += size
                trainable += size if parameter.requires_grad else 0
        return Count(total, trainable)


def outline(model: nn.Module) -> tuple[str, ...]:
    """One line for each module, indented by its depth, with its parameters in brackets."""
    sizes = Sizes(model)
    done: dict[int, tuple[str, ...]] = {}

    def lines_of(module: nn.Module) -> tuple[str, ...]:
        if id(module) in done:
            return done[id(module)]
        # Stands in while its children are outlined, in case one of them holds it.
        done[id(module)] = (f"{type(module).__name__} (as above)",)
        count = sizes.count(module)
        lines = [f"{type(module).__name__}{_arguments(module)}{f' [{count}]' if count.total else ''}"]
        alike: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        for name, child in module._modules.items():
            if child is not None:
                alike.setdefault((_pattern(name), lines_of(child)), []).append(name)
        for (_, (first, *rest)), names in alike.items():
            lines.append(f"  {fold_names(names)}: {f'{len(names)} x ' if names[1:] else ''}{first}")
            lines += [f"  {line}" for line in rest]
        done[id(module)] = tuple(lines)
        return done[id(module)]

    return lines_of(model)


def fold_names(names: Iterable[str]) -> str:
    """As in `layers.0-11, head`, or `layers.{0,2,...,10}` for every second layer."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = _NUMBERED.fullmatch(name)
        numbers.setdefault((match[1], match[3]) if match else (name, ""), []).append(
            match[2] if match else ""
        )
    return ", ".join(f"{before}{_fold_numbers(found)}{after}" for (before, after), found in numbers.items())


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _fold_numbers(texts: list[str]) -> str:
    if len(texts) == 1:
        return texts[0]
    if all(texts):
        steps = {int(later) - int(earlier) for earlier, later in pairwise(texts)}
        if steps == {1}:
            return f"{texts[0]}-{texts[-1]}"
        if len(steps) == 1 and len(texts) > 4:
            texts = [*texts[:2], "...", texts[-1]]
    return f"{{{','.join(texts)}}}"


def _arguments(module: nn.Module) -> str:
    """Only torch's own layers are asked, and only where their answer can touch no tensor."""
    if not type(module).extra_repr.__module__.startswith("torch.nn.modules."):
        return ""
    if "parametrizations" in module._modules or any(isinstance(v, Tensor) for v in vars(module).values()):
        return ""
    try:
        text = module.extra_repr()
    except (AttributeError, KeyError):
        return ""  # a subclass that dropped what its base prints
    return f"({text})" if text and "\n" not in text else ""
