"""LayerNorm and RMS norm as one node each, from any formula that multiplies out to them."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_sdpa_fuse import operators
from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.facts.store import Facts
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.graph.queries import kind, produced_by
from onnx_sdpa_fuse.graph.tensors import FLOAT
from onnx_sdpa_fuse.passes.layers.flatness import RowFlatness
from onnx_sdpa_fuse.passes.layers.formulas import (
    Expansion,
    Formula,
    Term,
    expansions,
    left_over,
    mean,
    upstream,
)
from onnx_sdpa_fuse.rewriting.rules import Match, Rule, Site
from onnx_sdpa_fuse.routes.parts import value_fits
from onnx_sdpa_fuse.symbolic.sizes import Shape
from onnx_sdpa_fuse.symbolic.views import View

_LAYER_NORM_OPSET, _RMS_NORM_OPSET = 17, 23
_ENDS = ("Mul", "Div", "Add", "Sub", "Cast")


@dataclass(frozen=True)
class _Norm:
    axes: tuple[int, ...]
    is_centred: bool
    epsilon: float
    # In terms of stored tensors.
    gain: Formula
    shift: Formula


def read_norm(found: Expansion, facts: Facts) -> _Norm | None:
    """`gain * (x - mean) / sqrt(variance + epsilon) + shift`, with or without the mean."""
    x, roots = found.x, found.formula.calls("Rsqrt")
    if len(roots) != 1 or found.axes is None:
        return None
    (root,), epsilon = roots, roots[0].argument.constant
    variance = root.argument - Formula.of(epsilon)
    for clamp in variance.calls("Relu"):  # A variance is never negative, but for rounding.
        variance = clamp.argument if variance == Formula.of(clamp) else variance
    gain, rest = found.formula.split(root, found.source)
    _, shift = rest.split(root)
    if epsilon < 0 or not all(atom in facts.constants for atom in gain.atoms | shift.atoms):
        return None
    for is_centred, centred in ((False, x), (True, x - mean(x))):
        whole = gain * centred * Formula.of(root) + shift
        if variance.is_close(mean(centred * centred), found.tolerance) and found.formula.is_close(
            whole, 1e-9
        ):
            return _Norm(found.axes, is_centred, epsilon, gain, shift)
    return None


def _readings(result: ir.Value, facts: Facts) -> list[tuple[Expansion, _Norm]]:
    return [
        (found, norm)
        for found in expansions(result, ("ReduceMean", "ReduceSum"), facts)
        if (norm := read_norm(found, facts))
        and norm.gain.items
        and (norm.is_centred or not norm.shift.items)
    ]


def _written_out(flatness: RowFlatness, site: Site) -> Match | None:
    """A LayerNorm is also an RMS norm of its centred input, and wins over that."""
    if not (readings := _readings(site.result, site.facts)):
        return None
    found, norm = max(readings, key=lambda each: each[1].is_centred)
    fits = value_fits(found.source, site.facts, site.analyses.backend.device)
    if fits is not None and fits.never_holds:
        raise UnprovenError(f"its kernel would be right only if {fits.meaning}")
    return _as_node(site, found, norm, centres_first=_would_cancel(flatness, site, found, norm))


def _would_cancel(flatness: RowFlatness, site: Site, found: Expansion, norm: _Norm) -> bool:
    if not (norm.is_centred and site.analyses.backend.device.variance_cancels):
        return False
    *others, channels = site.facts.shape(found.source)
    if norm.axes != (len(others),) or not isinstance(channels, int):
        return True
    return flatness.may_be_flat(found.source, channels, norm.epsilon, site.facts)


def _is_layer_norm(value: ir.Value, facts: Facts) -> bool:
    if kind(value.producer()) in _ENDS and value not in facts.constants:
        return any(norm.is_centred for _, norm in _readings(value, facts))
    return kind(value.producer()) == "LayerNormalization"


def norm_operator(site: Site, *, is_centred: bool) -> tuple[str, int] | None:
    """Return a norm's operator and the opset that it needs. onnxruntime has both at any opset."""
    standard = (
        ("LayerNormalization", _LAYER_NORM_OPSET)
        if is_centred
        else ("RMSNormalization", _RMS_NORM_OPSET)
    )
    if site.allows_opset(standard[1]) and not site.objection(standard[0]):
        return standard
    own = "LayerNormalization" if is_centred else "SimplifiedLayerNormalization"
    return (own, 1) if site.analyses.backend.is_onnxruntime else None


def _as_node(site: Site, found: Expansion, norm: _Norm, *, centres_first: bool) -> Match | None:
    facts, shape = site.facts, site.facts.shape(found.source)
    choice = norm_operator(site, is_centred=norm.is_centred)
    order = [*(axis for axis in range(len(shape)) if axis not in norm.axes), *norm.axes]
    stored = {
        atom: facts.view(atom).expand(shape).transpose(order)
        for atom in norm.gain.atoms | norm.shift.atoms
        if isinstance(atom, ir.Value)
    }
    rows = len(shape) - len(norm.axes)
    if choice is None or any(
        view.varies_along(at) for view in stored.values() for at in range(rows)
    ):
        return None
    channels = {atom: view.with_axes(view.axes[rows:]) for atom, view in stored.items()}

    def compute(builder: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        moved = View.of(_centred(builder, x, dtype, norm.axes) if centres_first else x, shape)
        moved = moved.transpose(order)
        weights = (
            _evaluated(builder, each, channels, moved.shape[rows:], dtype, facts)
            for each in (norm.gain, norm.shift)
            if each.items
        )
        value = builder.op(
            choice[0], builder.view(moved), *weights, axis=rows - len(shape), epsilon=norm.epsilon
        )
        back = [order.index(axis) for axis in range(len(shape))]
        return builder.view(View.of(value, moved.shape).transpose(back))

    title = "LayerNorm" if norm.is_centred else "RMS norm"
    return dataclasses.replace(found.replaced(title, choice[0], compute), opset=choice[1])


def _centred(builder: Builder, x: ir.Value, dtype: ir.DataType, axes: tuple[int, ...]) -> ir.Value:
    """In float32, as a mean in 16 bits may overflow."""
    wide = x if dtype == FLOAT else builder.cast(x, FLOAT)
    centred = builder.op("Sub", wide, builder.along("ReduceMean", wide, *axes))
    return centred if dtype == FLOAT else builder.cast(centred, dtype)


def _evaluated(
    builder: Builder,
    formula: Formula,
    views: Mapping[ir.Value, View],
    shape: Shape,
    dtype: ir.DataType,
    facts: Facts,
) -> ir.Value:
    """A formula such as `1 + weight`, as nodes that onnxruntime folds."""
    for value, view in views.items():
        if formula == Formula.of(value):
            return builder.converted(view, facts.dtype(value) or dtype, dtype)
    total = builder.op("Expand", builder.constant(formula.constant), builder.shape(shape))
    for term, coefficient in sorted(formula.items, key=_spelling):
        factors = [
            v for v, power in sorted(term, key=str) if isinstance(v, ir.Value) for _ in range(power)
        ]
        values = [builder.converted(views[v], facts.dtype(v) or dtype, FLOAT) for v in factors]
        product = functools.reduce(
            functools.partial(builder.op, "Mul"), values, builder.constant(coefficient)
        )
        total = builder.op("Add", total, product) if factors else total
    return total if dtype == FLOAT else builder.cast(total, dtype)


def _spelling(item: tuple[Term, float]) -> list[str]:
    """Sets have no order, and the same model must give the same result."""
    return sorted(map(str, item[0]))


def _left_over_root(site: Site) -> Match | None:
    is_of_mean = any(
        produced_by(value, "ReduceMean") for value in upstream(site.result, site.facts)[:4]
    )
    return left_over("a LayerNorm or an RMS norm")(site) if is_of_mean else None


def _written_out_layer_norm(flatness: RowFlatness, site: Site) -> Match | None:
    match = _written_out(flatness, site)
    return match if match and match.operator == "LayerNormalization" else None


def rules() -> list[Rule]:
    """Return the rules for one pass over one model."""
    written_out = functools.partial(_written_out, RowFlatness(_is_layer_norm))
    return [
        Rule("norm", _ENDS, written_out, operators.NORMS),
        Rule("norm", ("Sqrt",), _left_over_root),
    ]


def layer_norm_rule() -> Rule:
    """Return the rule for LayerNorm alone, likewise."""
    written_out = functools.partial(_written_out_layer_norm, RowFlatness(_is_layer_norm))
    return Rule("", _ENDS, written_out, operators.NORMS)
