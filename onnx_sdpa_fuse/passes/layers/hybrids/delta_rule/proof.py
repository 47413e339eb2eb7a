"""Show that a region computes the gated delta rule, however it is spelled.

Both are polynomials in the elements of q, k, v, beta, exp(g) and the state. Two different ones of
degree d agree at a random point modulo a prime p with a chance of at most d / p (Schwartz and
Zippel). We try three primes near 2^31, in exact arithmetic. So even at a degree of 2^15, another
formula passes with a chance below 2^-47, however close its values are to the rule's.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.queries import ancestors, operand
from onnx_sdpa_fuse.graph.tensors import Array
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.constants import Constants
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.evaluation import Evaluator, Tensor
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.field import PRIMES, Field
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.lanes import Lane, Layout, layouts_of
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.lengths import (
    NOT_PADDED_ALIKE,
    Padding,
    at_full_length,
    common_size,
)
from onnx_sdpa_fuse.passes.layers.hybrids.delta_rule.region import Region
from onnx_sdpa_fuse.symbolic.sizes import Shape, Size

TOKEN_INPUTS = 4  # Besides the decay: query, key, value and beta.
_NO_LANES = "its inputs have no batch and heads in common"


class Roles(NamedTuple):
    query: ir.Value
    key: ir.Value
    value: ir.Value
    beta: ir.Value
    decay: ir.Value
    result: ir.Value
    past: ir.Value | None  # None for a state of zeros.
    present: ir.Value | None
    is_value_major: bool  # Whether the state is [value size, key size], as the operator has it.

    @property
    def by_token(self) -> tuple[ir.Value, ...]:
        return self.query, self.key, self.value, self.beta, self.decay, self.result


class Sizes(NamedTuple):
    length: int
    key: int
    value: int
    decay: int  # 1, or `key` if each channel of the key has a decay of its own.


@dataclass(frozen=True)
class DeltaRule:
    """A region that is proven. Apart from batch and heads, each value is [tokens, channels]."""

    roles: Roles
    sizes: Sizes
    batch: Size
    heads: int
    lanes: Mapping[ir.Value, Sequence[int]]  # The axes of the batch and the heads, unless 1 long.
    shapes: Mapping[ir.Value, Shape]  # Of the results, at every length.
    padding: Padding | None

    @property
    def length(self) -> Size:
        return self.padding.length if self.padding else self.sizes.length


def prove(region: Region, order: Sequence[ir.Node], facts: Facts) -> DeltaRule:
    """Raises `UnprovenError` unless `region` is the rule, for every batch and every input."""
    if len(region.others) not in (TOKEN_INPUTS, TOKEN_INPUTS + 1):
        raise UnprovenError("its inputs are not just a query, key, value, beta, decay and state")
    if not region.results:
        raise UnprovenError("nothing reads its result")
    if not ancestors(region.inputs).isdisjoint(region.nodes):
        raise UnprovenError("one of its inputs is computed from the shape of a result")
    if len(region.results) > 2:
        raise UnprovenError("others read more of it than its result and its state")
    shapes = [facts.shape(each) for each in region.inputs]
    if min(map(len, shapes)) < 2 or common_size([each[0] for each in shapes], facts) is None:
        raise UnprovenError(_NO_LANES)
    full, padding = at_full_length(region, order, facts)
    errors = []
    for heads, lanes in _possible_lanes(region, full):
        try:
            return _proven(region, heads, lanes, padding, full)
        except UnprovenError as error:
            errors.append(error)
    raise errors[0] if errors else UnprovenError(_NO_LANES)


def _possible_lanes(
    region: Region, facts: Facts
) -> Iterator[tuple[int, dict[ir.Value, tuple[Lane, ...]]]]:
    """The batch comes first in each input, and the heads before or after the tokens."""
    shapes = [facts.shape(each)[:3] for each in region.inputs]
    rows, *others = shapes[0]
    batch = () if rows == 1 else (Lane(rows, 0),)
    for heads in dict.fromkeys(each for each in others if isinstance(each, int) and each > 1):
        choices = [[at for at in range(1, len(shape)) if shape[at] == heads] for shape in shapes]
        for axes in itertools.product(*choices):
            lanes = [(*batch, Lane(heads, axis)) for axis in axes]
            yield heads, dict(zip(region.inputs, lanes, strict=True))
    if 1 in others:
        yield 1, dict.fromkeys(region.inputs, batch)


def _proven(
    region: Region,
    heads: int,
    lanes: Mapping[ir.Value, tuple[Lane, ...]],
    padding: Padding | None,
    facts: Facts,
) -> DeltaRule:
    # At the full length, the result counts as it is with its padded tokens.
    uncut = {each: each for each in (*region.inputs, *region.results)}
    uncut |= {padding.cut.outputs[0]: operand(padding.cut)} if padding else {}
    nodes = [node for node in region.nodes if not padding or node is not padding.cut]
    constants = Constants(facts)
    layouts = layouts_of(nodes, lanes, constants, facts)
    roles, sizes = _roles(region, nodes, uncut, layouts, Evaluator(layouts, constants, facts))
    for value, whole in uncut.items():
        if any(facts.shape(whole)[each.axis] != each.size for each in layouts[whole].lanes):
            raise UnprovenError(f"the heads or rows of '{value.name}' have no axis of their own")
    if padding:
        _check_padding(padding, roles, sizes, {e: layouts[uncut[e]] for e in roles.by_token})
    axes = {value: [each.axis for each in layouts[whole].lanes] for value, whole in uncut.items()}
    shapes = {
        each: _at_every_length(each, facts.shape(uncut[each]), padding) for each in region.results
    }
    return DeltaRule(roles, sizes, facts.shape(region.decay)[0], heads, axes, shapes, padding)


def _at_every_length(result: ir.Value, shape: Shape, padding: Padding | None) -> Shape:
    if padding is None or result not in padding.axes:
        return shape
    axis = padding.axes[result]
    return *shape[:axis], padding.length, *shape[axis + 1 :]


def _check_padding(
    padding: Padding, roles: Roles, sizes: Sizes, layouts: Mapping[ir.Value, Layout]
) -> None:
    if padding.axes.keys() != set(roles.by_token):
        raise UnprovenError(NOT_PADDED_ALIKE)
    for value, axis in padding.axes.items():
        lanes, shape = layouts[value]
        is_lane = any(each.axis == axis for each in lanes)
        if is_lane or math.prod(shape[:axis]) != 1 or shape[axis] != sizes.length:
            raise UnprovenError(f"'{value.name}' is not padded or cut along its tokens")


def _roles(
    region: Region,
    nodes: Sequence[ir.Node],
    uncut: Mapping[ir.Value, ir.Value],
    layouts: Mapping[ir.Value, Layout],
    evaluator: Evaluator,
) -> tuple[Roles, Sizes]:
    """Find the role of each input and result, with which the region is the rule."""
    counts = {value: math.prod(layouts[whole].shape) for value, whole in uncut.items()}
    left = [(roles, sizes) for roles in _possible_roles(region) if (sizes := _sizes(roles, counts))]
    for field in map(Field, PRIMES if left else ()):
        random = np.random.default_rng(field.prime)
        given = {
            each: Tensor(random.integers(1, field.prime, layouts[each].shape), each is region.decay)
            for each in region.inputs
        }
        computed = evaluator.run(nodes, given, field)
        known = {value: computed[whole] for value, whole in uncut.items()}
        left = [each for each in left if _agrees(*each, known, field)]
    if not left:
        raise UnprovenError("its sums and products do not multiply out to the gated delta rule")
    return left[0]


def _possible_roles(region: Region) -> Iterator[Roles]:
    for query, key, value, beta, *pasts in itertools.permutations(region.others):
        for result, *presents in itertools.permutations(region.results):
            states = next(iter(pasts), None), next(iter(presents), None)
            for is_value_major in (False, True) if any(states) else (False,):
                yield Roles(query, key, value, beta, region.decay, result, *states, is_value_major)


def _sizes(roles: Roles, counts: Mapping[ir.Value, int]) -> Sizes | None:
    """Return the sizes that follow from `roles`, if the numbers of elements fit those."""
    length = counts[roles.beta]
    key, value, decay = (counts[each] // length for each in (roles.key, roles.value, roles.decay))
    wanted = [
        *((each, length * key) for each in (roles.query, roles.key)),
        *((each, length * value) for each in (roles.value, roles.result)),
        *((each, key * value) for each in (roles.past, roles.present)),
        (roles.decay, length * decay),
    ]
    fits = all(counts[each] == count for each, count in wanted if each is not None)
    return Sizes(length, key, value, decay) if fits and decay in (1, key) else None


def _agrees(roles: Roles, sizes: Sizes, known: Mapping[ir.Value, Tensor], field: Field) -> bool:
    """Run the rule token by token, and compare."""

    def rows(value: ir.Value) -> Array:
        return known[value].elements.reshape(sizes.length, -1)

    def matrix(value: ir.Value) -> Array:
        if roles.is_value_major:
            return known[value].elements.reshape(sizes.value, sizes.key).T
        return known[value].elements.reshape(sizes.key, sizes.value)

    if any(known[each].is_logarithm for each in (roles.result, roles.present) if each):
        return False
    state = matrix(roles.past) if roles.past else np.zeros((sizes.key, sizes.value), np.int64)
    for query, key, value, beta, decay, result in zip(*map(rows, roles.by_token), strict=True):
        state = field.product(state, decay[:, None])
        error = field.reduced(value - field.contraction("kv,k->v", state, key))
        state = field.reduced(state + field.product(key[:, None], field.product(error, beta)))
        if (field.contraction("kv,k->v", state, query) != result).any():
            return False
    return roles.present is None or bool((matrix(roles.present) == state).all())
