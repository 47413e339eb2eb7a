"""The ways in which attention can take real tokens only. Other blocks get their padding back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.attention.block import OPERANDS, Block
from onnx_sdpa_fuse.attention.sources import operand_values
from onnx_sdpa_fuse.backends.kernels import Kernel, exceeds_the_grid, is_aligned
from onnx_sdpa_fuse.passes.padding import by_row, packed, paged, windows
from onnx_sdpa_fuse.passes.padding.real_tokens import RealTokens
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic.views import View
from onnx_sdpa_fuse.tokens.pair_biases import pair_bias_nodes
from onnx_sdpa_fuse.tokens.region import TokenRegion


class Form(NamedTuple):
    needs: str  # The operator that the runtime must have.
    serves: Callable[[Block, TokenRegion, Analyses], bool]
    # From query, key and value as [tokens, heads, size], to [tokens, heads * size].
    emit: Callable[[RealTokens, Block, Sequence[View]], ir.Value]
    kernel: Callable[[Block], Kernel] | None  # None if the attention pass chooses the operator.
    opset: int = 1


_FORMS = (
    Form(by_row.OPERATOR, by_row.serves, by_row.emit, by_row.kernel, by_row.OPSET),
    Form(packed.OPERATOR, packed.serves, packed.emit, packed.kernel),
    Form(paged.OPERATOR, paged.serves, paged.emit, paged.kernel),
    Form(operators.MULTI_HEAD, windows.serves, windows.emit, None),
)


def form_of(block: Block, region: TokenRegion, analyses: Analyses) -> Form | None:
    backend = analyses.backend
    if analyses.options.target != "auto" or exceeds_the_grid(block.batch):
        return None
    if not block.bare_mask.padding or pair_bias_nodes(block, region.facts):
        return None  # Its mask or its bias is made for all pairs of a padded row.
    has_extras = block.cap or block.sink or block.query_scales or block.second_mask
    has_usual_heads = block.head_size == block.value_size and is_aligned(block.head_size)
    if has_extras or not has_usual_heads or not _has_plain_rows(block, region):
        return None
    able = (
        form
        for form in _FORMS
        if not (backend.objection(form.needs, block.dtype) or analyses.opset_objection(form.opset))
    )
    return next((form for form in able if form.serves(block, region, analyses)), None)


def _has_plain_rows(block: Block, region: TokenRegion) -> bool:
    """Whether each token's channels are in the order of the heads, going in and coming out."""

    def rows(view: View, value: ir.Value) -> View:
        return region.tokens.first(region.layout(value)).apply(view)

    for tensor, value in zip(map(block.operand, OPERANDS), operand_values(block), strict=True):
        stored = rows(region.layout(value).view, value)
        is_same = stored.factors == tensor.view.transpose((0, 2, 1, 3)).factors
        if not (is_same and tensor.view.base is value and tensor.dtype == block.dtype):
            return False
    return all(rows(each.tensor.view, each.value).is_plain for each in block.results)
