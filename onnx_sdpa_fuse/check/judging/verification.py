"""The outcome of `verify`, as data and as text."""

import re
from dataclasses import dataclass

from onnx_sdpa_fuse.backends.devices.registry import provider_named
from onnx_sdpa_fuse.report import wrapping

DOES_NOT_RUN = "the fused model does not run"
_MOST_LISTED = 4


@dataclass(frozen=True)
class OutputAgreement:
    name: str
    error: float  # The largest, as a share of the output's largest value.
    cosine: float  # The lowest.


@dataclass(frozen=True)
class Verification:
    passed: bool
    provider: str
    inputs: tuple[str, ...]  # A description of each set of inputs that was run.
    largest_error: float  # Of what the verdict rests on: the outputs, or else the blocks.
    tolerance: float
    judged_by_blocks: bool = False
    problem: str | None = None
    first_wrong_block: str | None = None
    outputs: tuple[OutputAgreement, ...] = ()
    rejected_inputs: tuple[str, ...] = ()
    missed_routes: tuple[str, ...] = ()
    unexercised_blocks: tuple[str, ...] = ()  # Those that never saw more than one key.
    pinned_choices: tuple[str, ...] = ()  # The nodes, such as ArgMax, that got the original's.
    quantisation_noise: float = 0.0  # What the original's own rounding does to its outputs.
    sensitivity: float = 0.0  # What the last digits of its floats do, where that had to be allowed.
    unchecked: tuple[str, ...] = ()  # What could not be compared, and why.
    on_cpu: tuple[str, ...] = ()  # Nodes whose tensor work ran there, although a GPU was in use.

    def __str__(self) -> str:
        lines = wrapping.paragraph(verdict(self))
        lines += [line for each in self.inputs for line in wrapping.paragraph(each, 2)]
        lines += [f"  {line}" for line in self._table()]
        for title, items in (
            ("The original rejected", self.rejected_inputs),
            ("No input reached", self.missed_routes),
            ("Never saw more than one key", self.unexercised_blocks),
            ("Scores were compared, and not the choices of", self.pinned_choices),
            ("Not compared", self.unchecked),
            ("Fell back to the CPU", self.on_cpu),
        ):
            lines += wrapping.paragraph(f"{title}: {_listed(items)}.") if items else []
        if self.quantisation_noise:
            noise = f"{self.quantisation_noise:.1e}"
            lines += wrapping.paragraph(f"The original's own rounding to integers errs by {noise}.")
        if self.sensitivity:
            lines += wrapping.paragraph(_sensitivity(self))
        return "\n".join(lines)

    def _table(self) -> list[str]:
        """Outputs that differ only in a layer's number share a row, which shows the worst."""
        rows = [("output", "error", "cosine")]
        for group in wrapping.grouped(
            self.outputs, lambda each: re.sub(r"(?<=\D)\d+", "*", each.name)
        ):
            name = group[0].name + (f" and {len(group) - 1} alike" if group[1:] else "")
            error, cosine = max(each.error for each in group), min(each.cosine for each in group)
            rows.append((name, f"{error:.1e}", f"{cosine:.6f}"))
        return wrapping.table(rows) if self.outputs else []


def _listed(items: tuple[str, ...]) -> str:
    more = f"; and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + more


def _sensitivity(found: Verification) -> str:
    moved = f"{found.sensitivity:.1e}"
    return f"The limit is raised, as the original's own last digits move its outputs by {moved}."


def verdict(found: Verification) -> str:
    where = provider_named(found.provider).title
    if not found.passed:
        return f"Verification failed on {where}: {found.problem}"
    what = "every output agrees"
    if found.judged_by_blocks:
        what = "the model is random or amplifies rounding, but every block's output agrees"
    return (
        f"Verified on {where}: {what} on {wrapping.count(len(found.inputs), 'set')} of inputs"
        f" (error {found.largest_error:.1e}, limit {found.tolerance:.0e})."
    )


def caveats(found: Verification) -> list[str]:
    """Say what a verification that has passed did not cover."""
    sentences = []
    if found.passed and found.unexercised_blocks:
        blocks = wrapping.count(len(found.unexercised_blocks), "block")
        sentences.append(f"{blocks} never saw more than one key. Pass longer inputs with --inputs.")
    if found.passed and found.missed_routes:
        sentences.append("Some of the result did not run in this check; --explain says which part.")
    if found.unchecked:
        sentences.append(f"Not compared: {_listed(found.unchecked)}.")
    if found.passed and found.on_cpu:
        sentences.append(f"Fell back to the CPU: {_listed(found.on_cpu)}.")
    if found.passed and found.sensitivity:
        sentences.append(_sensitivity(found))
    return sentences
