"""A warning where one name stands on lengths that the original model lets differ.

ONNX takes dimensions of one name to be equal, and so does every proof here. But onnxruntime does
not check that, and exports often call every length "sequence".
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.facts.bias import Add, Select
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import graph_of, operands
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Symbol
from onnx_sdpa_fuse.symbolic.views import View, base_value


def warnings(analyses: Analyses, blocks: Iterable[Block]) -> Iterator[str]:
    origins: dict[ir.Value, ir.Value] = {}
    for block in blocks:
        symbol = sizes.as_atom(block.queries)
        if not isinstance(symbol, Symbol) or symbol.name == "?":
            continue
        facts = analyses.facts[graph_of(block.node)]
        others = [block.key.view] if block.key.view.shape[2] == block.queries else []
        if block.cache:
            others += [block.cache.past[0], *_bias_views(block)]
        views = (block.query.view, *others)
        inputs = {_origin(base_value(view), facts, origins) for view in views}
        named = [each for each in inputs if symbol.name in map(str, each.shape or ())]
        named = [each for each in named if each.is_graph_input()]
        if len(named) > 1:
            yield (
                f"Several inputs call a length '{symbol.name}', and the result needs those to be"
                " equal. If they can differ, export with a name for each."
            )


def _bias_views(block: Block) -> Iterator[View]:
    yield from (each.tensor.view for each in block.mask.token_masks)
    yield from (step.term.view for step in block.bias if isinstance(step, Add))
    yield from (step.condition.view for step in block.bias if isinstance(step, Select))


def _origin(value: ir.Value, facts: Facts, known: dict[ir.Value, ir.Value]) -> ir.Value:
    """The input from which `value` has its rows: follow each node's first run-time operand."""
    chain = [value]
    while chain[-1] not in known and (node := chain[-1].producer()):
        data = (v for v in operands(node) if v not in facts.constants and facts.raw(v).data is None)
        if (source := next(data, None)) is None:
            break
        chain.append(source)
    known.update(dict.fromkeys(chain, known.get(chain[-1], chain[-1])))
    return known[value]
