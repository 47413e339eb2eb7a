"""A proven rule as GatedDeltaNet, with its gates inside and the norms of query and key before it.

The operator's own norm adds 1e-12 under its root. Models add 1e-6, which gives other results for
short vectors, so an RMS norm with the model's epsilon stands before it.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import data_results, kind, readers
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.graph.walk import walk
from onnx_sdpa_fuse.operators import CASTS, DELTA_NET, REARRANGING
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule import operands
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.operands import Normed, Operand, Softplus
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.proof import DeltaRule
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size
from onnx_sdpa_fuse.symbolic.views import Factor, View

_SWAP = (0, 1, 3, 2)
_HELD_IN_REGISTERS = (64, 128, 256)  # Sizes of keys whose kernels need no shared memory.


@dataclass(frozen=True)
class Node:
    """What the operator will read."""

    rule: DeltaRule
    dtype: ir.DataType
    query: Normed
    key: Normed
    value: Operand
    beta: Operand
    has_sigmoid: bool
    decay: Operand
    softplus: Softplus | None
    parts: int  # The operator has this many heads for each of the rule's.

    @property
    def state_shape(self) -> Shape:
        rule = self.rule
        return rule.batch, rule.heads * self.parts, rule.sizes.value // self.parts, rule.sizes.key

    @property
    def replaced(self) -> list[ir.Value]:
        roles = self.rule.roles
        return [roles.result, roles.present] if roles.present else [roles.result]


def node_for(rule: DeltaRule, site: Site) -> Node:
    """Raises `UnprovenError` if the backend does not run it."""
    roles, facts = rule.roles, site.facts
    query, key = (operands.normed(rule, each, facts) for each in (roles.query, roles.key))
    if query.x.view.shape != key.x.view.shape:
        query, key = (_for_each_head(each, rule.heads) for each in (query, key))
    value, _ = operands.by_token(rule, roles.value, rule.sizes.value, facts)
    beta, _ = operands.by_token(rule, roles.beta, 1, facts)
    decay, _ = operands.by_token(rule, roles.decay, rule.sizes.decay, facts)
    logit, softplus = operands.before_sigmoid(beta, facts), operands.before_softplus(decay, facts)
    # A model of 16 bits casts its tokens up for the rule. The operator does that itself.
    types = {query.x.dtype, key.x.dtype, value.dtype}
    dtype = types.pop() if len(types) == 1 else FLOAT
    dtype = dtype if _ends_in(dtype, roles.result, facts) else FLOAT
    if not {dtype, facts.dtype(roles.result)} <= PRECISIONS.keys():
        raise UnprovenError("it is not in 16 or 32 bits")
    if problem := site.objection(DELTA_NET, dtype):
        raise UnprovenError(f"{DELTA_NET} cannot serve: {problem}")
    return Node(
        rule,
        dtype,
        query,
        key,
        value,
        beta=logit or beta,
        has_sigmoid=logit is not None,
        decay=softplus.x if softplus else decay,
        softplus=softplus,
        parts=_parts_of_a_head(rule, site),
    )


def _ends_in(dtype: ir.DataType, result: ir.Value, facts: Facts) -> bool:
    """Whether the original rounds `result` to `dtype` too, before anything computes with it."""
    if facts.dtype(result) == dtype:
        return True
    copies = list(walk([result], lambda each: data_results(each, REARRANGING)))
    others = (node for each in copies for node in readers(each) if kind(node) not in REARRANGING)
    is_rounded = all(kind(e) in CASTS and facts.dtype(e.outputs[0]) == dtype for e in others)
    return is_rounded and not any(each.is_graph_output() for each in copies)


def _for_each_head(normed: Normed, heads: int) -> Normed:
    view = _repeated(normed.x.view, sizes.divide_exactly(heads, normed.x.view.shape[2]) or 1)
    return dataclasses.replace(normed, x=normed.x._replace(view=view))


def _repeated(view: View, times: Size) -> View:
    batch, length, heads, channels = view.axes
    return (
        view
        if times == 1
        else view.with_axes((batch, length, (*heads, Factor(times, 0)), channels))
    )


def _parts_of_a_head(rule: DeltaRule, site: Site) -> int:
    """Return into how many heads to divide each, so that their states fit into shared memory.

    The channels of a value never meet, so each share of them is a head of its own.
    """
    room, key, value = site.analyses.backend.device.shared_memory, rule.sizes.key, rule.sizes.value
    if room is None or key in _HELD_IN_REGISTERS:
        return 1
    for parts in (each for each in range(1, value + 1) if value % each == 0):
        if FLOAT.itemsize * ((key + 1) * value // parts + 3 * key) <= room:
            return parts
    raise UnprovenError(f"keys of {key} channels do not fit into the kernel's shared memory")


def emit(builder: Builder, node: Node, norm: str, facts: Facts) -> list[ir.Value]:
    """Return a new value for each of `node.replaced`. `norm` is the operator of an RMS norm."""
    rule, roles = node.rule, node.rule.roles
    tokens, size = (
        (rule.batch, rule.length, rule.heads * node.parts),
        rule.sizes.value // node.parts,
    )
    result, present = builder.results(
        DELTA_NET,
        _normed(builder, node.query, 1, node.dtype, norm),
        _normed(builder, node.key, node.key.factor, node.dtype, norm),
        builder.converted(node.value.view.reshape((*tokens, size)), node.value.dtype, node.dtype),
        None,
        *_gates(builder, node),
        _past(builder, node, facts),
        *_gate_weights(builder, node),
        outputs=2,
        scale=float(node.query.factor),
        beta_activation="sigmoid" if node.has_sigmoid else None,
        gate_activation="softplus" if node.softplus else None,
    )
    by_token = View.of(result, (*tokens, size)).reshape(node.value.view.shape)
    by_head = by_token.transpose((0, 2, 1, 3))
    values = [_laid_out(builder, by_head, node.dtype, rule, roles.result, facts)]
    if roles.present is not None:
        state = builder.reshape(present, node.state_shape, _state_shape(rule, is_value_major=True))
        state = state if roles.is_value_major else builder.op("Transpose", state, perm=_SWAP)
        view = View.of(state, _state_shape(rule, is_value_major=roles.is_value_major))
        values.append(_laid_out(builder, view, FLOAT, rule, roles.present, facts))
    return values


def _gates(builder: Builder, node: Node) -> Iterator[ir.Value]:
    """Yield the decay and beta, which must have one type."""
    dtype = node.dtype if node.beta.dtype == node.decay.dtype == node.dtype else FLOAT
    for gate in (node.decay, node.beta):
        view = _repeated(gate.view, node.parts)
        view = view.reshape(view.shape[:-1]) if view.shape[-1] == 1 else view
        yield builder.converted(view, gate.dtype, dtype)


def _gate_weights(builder: Builder, node: Node) -> list[ir.Value]:
    if node.softplus is None:
        return []
    bias = node.softplus.bias[:, 0] if node.rule.sizes.decay == 1 else node.softplus.bias
    return [builder.constant(each.repeat(node.parts, 0)) for each in (node.softplus.log_rate, bias)]


def _normed(
    builder: Builder, normed: Normed, factor: float, dtype: ir.DataType, norm: str
) -> ir.Value:
    x, size = builder.converted(*normed.x, dtype), normed.x.view.shape[-1]
    assert isinstance(size, int)
    if normed.epsilon is None:
        return x if factor == 1 else builder.op("Mul", x, builder.constant(factor, dtype))
    gain = builder.constant(np.full(size, factor / math.sqrt(size)), dtype)
    return builder.op(norm, x, gain, axis=-1, epsilon=normed.epsilon / size)


def _state_shape(rule: DeltaRule, *, is_value_major: bool) -> Shape:
    key, value = rule.sizes.key, rule.sizes.value
    return rule.batch, rule.heads, *((value, key) if is_value_major else (key, value))


def _past(builder: Builder, node: Node, facts: Facts) -> ir.Value | None:
    """Return the state as the operator takes it: in float32, and with the key's channels last."""
    rule, roles = node.rule, node.rule.roles
    if roles.past is None:
        return None
    traced = operands.behind(roles.past, facts)
    view = traced.view.transpose(operands.lanes_first(rule, roles.past, facts.rank(roles.past)))
    view = view.reshape(_state_shape(rule, is_value_major=roles.is_value_major))
    state = builder.converted(view, traced.dtype, FLOAT)
    state = state if roles.is_value_major else builder.op("Transpose", state, perm=_SWAP)
    return builder.reshape(state, _state_shape(rule, is_value_major=True), node.state_shape)


def _laid_out(
    builder: Builder, view: View, dtype: ir.DataType, rule: DeltaRule, old: ir.Value, facts: Facts
) -> ir.Value:
    """Write `view`, which has the batch and the heads first, as `old` is laid out and typed."""
    shape = rule.shapes[old]
    order = operands.lanes_first(rule, old, len(shape))
    view = view.reshape(tuple(shape[axis] for axis in order))
    view = view.transpose([order.index(axis) for axis in range(len(shape))])
    return builder.converted(view, dtype, facts.dtype(old) or FLOAT)
