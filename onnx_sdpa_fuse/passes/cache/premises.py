"""What a shared cache takes for granted about the sizes of a decoder's inputs."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block, NotAttention
from onnx_sdpa_fuse.errors import ConversionError
from onnx_sdpa_fuse.facts.masks import Masks, reads_of
from onnx_sdpa_fuse.facts.shape_rules import slice_ranges
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import (
    kind,
    label,
    name_of,
    operand,
    operands,
)
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.report.data import Assumption
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size, Symbol


@contextlib.contextmanager
def refusing_the_model() -> Iterator[None]:
    """One block that cannot share its cache stops the whole conversion."""
    try:
        yield
    except Refusal as refusal:
        reason = refusal.reason.rstrip(".")
        where = "" if name_of(refusal.node) in reason else f" at {label(refusal.node)}"
        raise ConversionError(f"its cache cannot be shared{where}: {reason}") from refusal


def with_premises(analyses: Analyses) -> tuple[Analyses, list[Assumption]]:
    assumed: list[Assumption] = []
    if equal := _lengths_of_pasts(analyses):
        analyses = analyses.assuming(equal)
        assumed.append(Assumption("All pasts have one length, as each run appends to them all."))
    _check_all_attention_is_open(analyses)
    if not (cached := [block for block in analyses.blocks if block.cache]):
        raise Refusal(
            analyses.model.graph[-1], "No attention appends its keys and values to a past."
        )
    if equal := _sizes_of_the_mask(analyses, cached[0]):
        analyses = analyses.assuming(equal)
        assumed.append(
            Assumption("The mask has a row for each sequence, and a column for each token.")
        )
    keys = {block.keys for block in analyses.blocks if block.cache}
    if any(_lengths_of_table_ends(analyses, keys)):
        analyses = analyses.assuming([])  # Such lengths get new symbols in the copy.
        for pair in list(_lengths_of_table_ends(analyses, keys)):
            analyses.main_facts.equalities.replace(*pair)
    return analyses, assumed


def last_rows_of_a_table(node: ir.Node, keys: Size, facts: Facts) -> Iterator[tuple[int, int]]:
    """Yield each axis along which `node` is `table[-keys:]`, and the table's length there."""
    if kind(node) != "Slice" or operand(node) not in facts.constants:
        return
    if not all(facts.is_size(each) for each in operands(node)[1:]):
        return
    starts, stops = (facts.sizes(operand(node, at)) for at in (1, 2))
    ranges = zip(slice_ranges(node, facts).items(), starts, stops, strict=True)
    for (axis, kept), start, stop in ranges:
        rows = facts.shape(operand(node))[axis]
        is_the_end = start + keys in (0, rows) and kept.step == 1 and sizes.at_most(rows, stop)
        if is_the_end and isinstance(rows, int):
            yield axis, rows


def _lengths_of_table_ends(analyses: Analyses, totals: set[Size]) -> Iterator[tuple[Size, Size]]:
    """No run has more keys than the cache holds, so a table that is longer has a row for each."""
    facts, capacity = analyses.main_facts, analyses.options.shared_cache or 0
    for keys in totals:
        for node in filter(facts.is_live, analyses.model.graph):
            for axis, rows in last_rows_of_a_table(node, keys, facts):
                start, length = (
                    slice_ranges(node, facts)[axis].start,
                    facts.shape(node.outputs[0])[axis],
                )
                if rows >= capacity:
                    yield (length, keys) if start is None else (start, rows - keys)


def mask_input(analyses: Analyses, block: Block) -> ir.Value | None:
    """Return the one input of batch by tokens that the mask of `block` reads, if there is one."""
    facts = analyses.main_facts
    cases = Masks(facts).cases(block.bias, block.shape, reads_inputs=True)
    masks = {read.value for read in reads_of(cases) if read.value in analyses.interface.masks}
    return mask if len(masks) == 1 and facts.rank(mask := masks.pop()) == 2 else None


def _check_all_attention_is_open(analyses: Analyses) -> None:
    for node, match in analyses.matches:
        if isinstance(match, Refusal) and not isinstance(match, NotAttention):
            raise match
        if node.graph is not analyses.model.graph and isinstance(match, list):
            raise Refusal(
                node, "It stands in a branch or loop. Export the decoder without merging."
            )


def _lengths_of_pasts(analyses: Analyses) -> list[tuple[Size, Size]]:
    """Return the pairs of lengths that differ. torch.export gives each past a dimension."""
    facts = analyses.main_facts
    lengths = [facts.shape(past.value)[past.axis] for past in analyses.interface.pasts]
    if any(isinstance(each, int) for each in lengths):
        return []
    pairs = [(each, lengths[0]) for each in lengths]
    # The operator itself rejects a run with more or fewer new keys than queries.
    new = [(each.key.view.shape[2], each.queries) for each in analyses.blocks if each.cache]
    pairs += [(keys, queries) for keys, queries in new if repr(keys) == repr(queries) != "?"]
    # A buffer has the rows, the heads and the size of the new keys, whatever a past calls them.
    for block in analyses.blocks:
        for past in block.cache.past if block.cache else ():
            pairs += [(past.shape[at], block.key.view.shape[at]) for at in (0, 1, 3)]
    return [(one, other) for one, other in pairs if one != other]


def _sizes_of_the_mask(analyses: Analyses, block: Block) -> list[tuple[Size, Size]]:
    """Pair the mask's sizes with those of the tokens.

    Exporters give it dimensions of its own, and then little follows for the bias or the positions.
    """
    facts, interface = analyses.main_facts, analyses.interface
    if (mask := mask_input(analyses, block)) is None:
        return []
    rows, width = facts.shape(mask)
    # The block's own sizes may be broadcast with the mask's. Those of the other inputs are not.
    plain = {
        size
        for each in interface.inputs
        if each is not mask and facts.has_shape(each)
        for size in facts.shape(each)
    }
    batch, length = (
        next((e for e in map(sizes.of, _by_age(size)) if e in plain and e != block.past), size)
        for size in (block.batch, block.queries)
    )
    if isinstance(width, int) or width == length:
        return []
    return [(width, block.past + length), *([] if isinstance(rows, int) else [(rows, batch)])]


def _by_age(size: Size) -> list[Symbol]:
    return sorted(sizes.symbols(size), key=lambda each: each.serial)
