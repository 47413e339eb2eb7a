"""A pass, with when it runs and what it must follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.rewriting.proposal import Pass

Condition: TypeAlias = Callable[[Analyses], object]


def always(analyses: Analyses) -> bool:
    return True


@dataclass(frozen=True)
class Stage:
    name: str
    decide: Pass
    # Stages that share a condition run together: it is asked once, at the first of them.
    when: Condition = always
    after: tuple[str, ...] = ()  # The stages that it must follow, whichever of them run.
