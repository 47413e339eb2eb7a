"""Caches: those that grow by a Concat in each run, and those of fixed capacity."""

import dataclasses

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block, Cache
from onnx_sdpa_fuse.attention.readers import entries_into
from onnx_sdpa_fuse.facts.bias import Tensor
from onnx_sdpa_fuse.facts.layouts import trace
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import attribute, operands, produced_by
from onnx_sdpa_fuse.symbolic import sizes

_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


def with_cache(block: Block, facts: Facts) -> Block:
    """`block` with the Concats that append its key and value to a past taken into it."""
    key, value = (_appending_node(tensor, block, facts) for tensor in (block.key, block.value))
    if key is None or value is None or key is value:
        return block
    past = [facts.view(_uncopied(operands(node)[0])) for node in (key, value)]
    new = [trace(operands(node)[1], facts, cuts="useful") for node in (key, value)]
    if past[0].shape[2] != past[1].shape[2] or new[0].view.shape[2] != new[1].view.shape[2]:
        return block
    return dataclasses.replace(
        block,
        key=Tensor(new[0].view, block.key.dtype),
        value=Tensor(new[1].view, block.value.dtype),
        cache=Cache((past[0], past[1]), (key.outputs[0], value.outputs[0])),
        bypassed=block.bypassed + new[0].passed + new[1].passed,
    )


def _uncopied(past: ir.Value) -> ir.Value:
    """TorchScript writes a past that is appended to an empty cache as a Concat of one input."""
    node = produced_by(past, "Concat")
    return operands(node)[0] if node and len(node.inputs) == 1 else past


def _appending_node(tensor: Tensor, block: Block, facts: Facts) -> ir.Node | None:
    view, joined = tensor.view, tensor.view.base
    if not (isinstance(joined, ir.Value) and view.is_plain and view.shape == view.base_shape):
        return None
    node = produced_by(joined, "Concat")
    if node is None or node.graph is not block.node.graph or tensor.dtype != block.dtype:
        return None
    if len(node.inputs) != 2 or attribute(node, "axis") % 4 != 2:
        return None
    past, new = (facts.shape(value) for value in operands(node))
    if new != (*view.shape[:2], new[2], view.shape[3]) or not sizes.at_most(1, new[2]):
        return None
    # Two sequences that are joined in one run, as text and image are, make no cache.
    is_stored = operands(node)[0].producer() is None or not sizes.at_most(1, past[2])
    is_private = entries_into(block, joined, may_leave=True) is not None
    return node if is_stored and is_private else None


def with_fixed_cache(block: Block, facts: Facts) -> Block:
    """Mark `block` if its key and value are caches of fixed capacity that each run writes to."""
    is_fixed = all(scatter_into_input(tensor, facts) for tensor in (block.key, block.value))
    return dataclasses.replace(block, has_fixed_cache=is_fixed)


def scatter_into_input(tensor: Tensor, facts: Facts) -> ir.Node | None:
    base = tensor.view.base
    node = produced_by(base, *_SCATTERS) if isinstance(base, ir.Value) else None
    source = trace(operands(node)[0], facts).view.base if node else None
    is_input = isinstance(source, ir.Value) and source.producer() is None
    return node if is_input and source not in facts.constants else None
