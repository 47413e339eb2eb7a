"""A proven rule as GatedDeltaNet, with its gates inside and the norms of query and key before it.

The operator's own norm adds 1e-12 under its root. Models add 1e-6, which gives other results for
short vectors, so an RMS norm with the model's epsilon stands before it.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.operators import DELTA_NET
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule import operands
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.operands import Normed, Operand, Softplus
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.proof import DeltaRule
from onnx_sdpa_fuse.precisions import PRECISIONS
from onnx_sdpa_fuse.rewriting.rules import Site
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.views import Factor, View

_SWAP = (0, 1, 3, 2)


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
    if not {dtype, facts.dtype(roles.result)} <= PRECISIONS.keys():
        raise UnprovenError("it is not in 16 or 32 bits")
    if problem := site.objection(DELTA_NET, dtype):
        raise UnprovenError(f"{DELTA_NET} cannot serve: {problem}")
    decay = softplus.x if softplus else decay
    return Node(rule, dtype, query, key, value, logit or beta, logit is not None, decay, softplus)


def _for_each_head(normed: Normed, heads: int) -> Normed:
    view = normed.x.view
    batch, length, own, channels = view.axes
    repeats = sizes.divide_exactly(heads, view.shape[2]) or 1
    own += (Factor(repeats, 0),) if repeats != 1 else ()
    repeated = normed.x._replace(view=view.with_axes((batch, length, own, channels)))
    return dataclasses.replace(normed, x=repeated)


def emit(builder: Builder, node: Node, norm: str, facts: Facts) -> list[ir.Value]:
    """Return a new value for each of `node.replaced`. `norm` is the operator of an RMS norm."""
    rule, roles, softplus = node.rule, node.rule.roles, node.softplus
    gate_type = node.dtype if node.beta.dtype == node.decay.dtype == node.dtype else FLOAT
    tokens = (rule.batch, rule.length, rule.heads)
    decays = (*tokens, rule.sizes.decay) if rule.sizes.decay > 1 else tokens
    result, present = builder.results(
        DELTA_NET,
        _normed(builder, node.query, 1, node.dtype, norm),
        _normed(builder, node.key, node.key.factor, node.dtype, norm),
        builder.converted(*node.value, node.dtype),
        None,
        builder.converted(node.decay.view.reshape(decays), node.decay.dtype, gate_type),
        builder.converted(node.beta.view.reshape(tokens), node.beta.dtype, gate_type),
        _past(builder, rule, facts),
        *_gate_weights(builder, softplus),
        outputs=2,
        scale=float(node.query.factor),
        beta_activation="sigmoid" if node.has_sigmoid else None,
        gate_activation="softplus" if softplus else None,
    )
    by_head = View.of(result, (*tokens, rule.sizes.value)).transpose((0, 2, 1, 3))
    values = [_laid_out(builder, by_head, node.dtype, rule, roles.result, facts)]
    if roles.present is not None:
        state = View.of(present, (rule.batch, rule.heads, rule.sizes.value, rule.sizes.key))
        state = state if roles.is_value_major else state.transpose(_SWAP)
        values.append(_laid_out(builder, state, FLOAT, rule, roles.present, facts))
    return values


def _gate_weights(builder: Builder, softplus: Softplus | None) -> list[ir.Value]:
    if softplus is None:
        return []
    bias = softplus.bias[:, 0] if softplus.bias.shape[1] == 1 else softplus.bias
    return [builder.constant(softplus.log_rate), builder.constant(bias)]


def _normed(
    builder: Builder, normed: Normed, factor: float, dtype: ir.DataType, norm: str
) -> ir.Value:
    x, size = builder.converted(*normed.x, dtype), normed.x.view.shape[-1]
    assert isinstance(size, int)
    if normed.epsilon is None:
        return x if factor == 1 else builder.op("Mul", x, builder.constant(factor, dtype))
    gain = builder.constant(np.full(size, factor / math.sqrt(size)), dtype)
    return builder.op(norm, x, gain, axis=-1, epsilon=normed.epsilon / size)


def _past(builder: Builder, rule: DeltaRule, facts: Facts) -> ir.Value | None:
    """Return the state as the operator takes it: in float32, and with the key's channels last."""
    if (past := rule.roles.past) is None:
        return None
    traced, key, value = operands.behind(past, facts), rule.sizes.key, rule.sizes.value
    view = traced.view.transpose(operands.lanes_first(rule, past, facts.rank(past)))
    if rule.roles.is_value_major:
        view = view.reshape((rule.batch, rule.heads, value, key))
    else:
        view = view.reshape((rule.batch, rule.heads, key, value)).transpose(_SWAP)
    return builder.converted(view, traced.dtype, FLOAT)


def _laid_out(
    builder: Builder, view: View, dtype: ir.DataType, rule: DeltaRule, old: ir.Value, facts: Facts
) -> ir.Value:
    """Write `view`, which has the batch and the heads first, as `old` is laid out and typed."""
    shape = rule.shapes[old]
    order = operands.lanes_first(rule, old, len(shape))
    view = view.reshape(tuple(shape[axis] for axis in order))
    view = view.transpose([order.index(axis) for axis in range(len(shape))])
    return builder.converted(view, dtype, facts.dtype(old) or FLOAT)
