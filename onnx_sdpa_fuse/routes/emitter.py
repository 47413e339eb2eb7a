"""One route of a block: its operands spelled for the operator, the node, and its output."""

import dataclasses
from collections.abc import Callable, Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.attention.results import replacements_for
from onnx_sdpa_fuse.backends.kernels import ALIGNMENT
from onnx_sdpa_fuse.facts.bias import Scale, Tensor
from onnx_sdpa_fuse.graph import queries
from onnx_sdpa_fuse.graph.builder import Builder
from onnx_sdpa_fuse.routes import bias as biases
from onnx_sdpa_fuse.routes import parts
from onnx_sdpa_fuse.routes.plan import Context, Route
from onnx_sdpa_fuse.routes.targets.base import Counts, Emitted, Operands
from onnx_sdpa_fuse.routes.targets.registry import target_of
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size
from onnx_sdpa_fuse.symbolic.views import Factor, View

# Between [batch, heads, length, size] and [batch, length, heads, size], either way.
_SWAP = (0, 2, 1, 3)


class RouteEmitter:
    """`block` is the one that the operator sees, as `chunks.as_chunks` gives it."""

    def __init__(self, builder: Builder, block: Block, route: Route) -> None:
        if route.changes.folds_rotary:
            block = block.with_view("query", block.unrotated[0]).with_view(
                "key", block.unrotated[1]
            )
        self._builder, self._block, self._route = builder, block, route
        self._dtype = ir.DataType.FLOAT if route.changes.widens else block.dtype

    def emit(self, counts: Counts | None, context: Context) -> Emitted:
        block, route, changes = self._block, self._route, self._route.changes
        key, value, past, present = self._keys_and_values()
        extra_keys = block.extra_keys if route.form.bias else 0
        extra_keys += _shortfall(block.keys + extra_keys) if changes.pads_keys else 0
        query = self._padded(self._scaled_query(), 0)
        key, value = map(self._repeated, self._with_extra_keys(key, value, extra_keys))
        extra_tokens = _shortfall(block.keys) if changes.pads_tokens else 0
        bias, bias_in_parts, has_key = None, None, None
        if route.form.in_parts:
            bias_in_parts, has_key = self._bias_view(block, extra_keys, extra_tokens)
        elif route.form.bias:
            bias, has_key = self._bias(extra_keys, extra_tokens)
            fits = parts.bias_fits(block, context.device)
            if fits is not None and fits not in route.form.conditions:
                bias = parts.checked(self._builder, bias, {fits: parts.TOO_LARGE})
        if changes.stacks_groups:
            query = self._stacked(query)
        is_default = block.has_default_scale and query.shape[3] == block.head_size
        scale = (
            None
            if is_default and block.query_scale_bound == 1
            else block.scale * block.query_scale_bound
        )
        operands = Operands(
            query, key, value, past, bias, counts, changes, scale, extra_tokens, bias_in_parts
        )
        known = len(self._builder.nodes)
        emitted = target_of(route).emit(self._builder, block, route.form, operands, context)
        self._name_after_block(self._builder.nodes[known:])
        return Emitted(self._finished(emitted.output, has_key), emitted.present or present)

    def _name_after_block(self, nodes: list[ir.Node]) -> None:
        """So that profiles, and onnxruntime's account of its kernels, say which block ran."""
        for node in nodes:
            if queries.kind(node) == self._route.operator:
                node.name = f"{queries.name_of(self._block.node)}/{node.name}"

    def _through(
        self,
        view: View,
        change: Callable[[ir.Value, tuple[int, ...]], ir.Value],
        shape: sizes.Shape | None = None,
    ) -> View:
        """Write `view` out in the cheaper of two axis orders, and pass it through `change`."""
        order = (0, 1, 2, 3) if view.is_plain else _SWAP
        changed = change(self._builder.view(view.transpose(order)), order)
        return View.of(changed, tuple((shape or view.shape)[axis] for axis in order)).transpose(
            order
        )

    def _typed(self, view: View, dtype: ir.DataType, wanted: ir.DataType) -> View:
        if dtype == wanted:
            return view
        return self._through(view, lambda value, _: self._builder.cast(value, wanted))

    def _times(self, view: View, factor: Tensor, op_type: str = "Mul") -> View:
        def multiply(value: ir.Value, order: tuple[int, ...]) -> ir.Value:
            narrow = factor.view.narrowed().transpose(order)
            other = self._builder.converted(narrow, factor.dtype, self._dtype)
            return self._builder.op(op_type, value, other)

        return self._through(view, multiply)

    def _scaled_query(self) -> View:
        view = self._typed(self._block.query.view, self._block.query.dtype, self._dtype)
        bound = self._block.query_scale_bound
        shrinking = [] if bound == 1 else [Scale(1 / bound)]
        for scale in (*shrinking, *self._block.query_scales):
            factor = scale.factor
            if not isinstance(factor, Tensor):
                constant = self._builder.constant([[[[factor]]]], self._dtype)
                factor = Tensor(View.of(constant, (1, 1, 1, 1)), self._dtype)
            view = self._times(view, factor, "Div" if scale.divides else "Mul")
        if self._route.changes.zeroes_blind_queries:
            flags = biases.sees_a_key(self._builder, self._block)
            kept = biases.as_view(self._builder, flags, self._dtype)
            view = self._times(view, Tensor(kept, self._dtype))
        return view

    def _keys_and_values(self) -> tuple[View, View, tuple[ir.Value, ...], tuple[ir.Value, ...]]:
        """Key and value, the past for the operator to extend, or else the present made here."""
        block, builder = self._block, self._builder
        tensors = block.key, block.value
        views = [tensor.view for tensor in tensors]
        past = tuple(map(self._past, block.cache.past, views)) if block.cache else ()
        present: tuple[ir.Value, ...] = ()
        if past and not self._route.changes.folds_cache:
            pairs = zip(past, views, strict=True)
            present = tuple(
                builder.op("Concat", old, builder.view(new), axis=2) for old, new in pairs
            )
            views = [
                View.of(joined, (*new.shape[:2], block.keys, new.shape[3]))
                for joined, new in zip(present, views, strict=True)
            ]
        key, value = (
            self._typed(v, t.dtype, self._dtype) for v, t in zip(views, tensors, strict=True)
        )
        return key, value, () if present else past, present

    def _past(self, past: View, new: View) -> ir.Value:
        """A Concat takes an empty past of any shape. The fused operators do not."""
        value, (batch, heads, _, size) = self._builder.view(past), new.shape
        if past.shape == (batch, heads, past.shape[2], size):
            return value
        return self._builder.op("Reshape", value, self._builder.shape((batch, heads, -1, size)))

    def _with_extra_keys(self, key: View, value: View, count: Size) -> Iterator[View]:
        """Hidden keys may hold anything finite. Added before the layers, they cost one copy."""
        block, builder = self._block, self._builder
        if block.twins and self._route.form.bias:
            for view, copies in (key, block.twins.copies_keys), (value, block.twins.copies_values):
                yield (
                    self._padded(_twice(view), count - block.keys)
                    if copies
                    else self._padded(view, count)
                )
            return
        is_dense = block.projections and not any(layer.encoding for layer in block.projections)
        if count == 0 or not is_dense or block.sink or block.rotary or block.cache:
            yield from (self._padded(view, count) for view in (key, value))
            return
        source = builder.padded(block.projections[0].source, 1, count, block.dtype)
        for view, layer in zip((key, value), block.projections[1:], strict=True):
            # As a Softmax ignores the key's bias, only a soft cap needs it.
            bias = None if layer is block.projections[1] and block.cap is None else layer.bias
            rows = dataclasses.replace(layer, source=source, bias=bias).emit(builder)
            longer = View.by_head(rows, (*view.shape[:2], view.shape[2] + count, view.shape[3]))
            yield self._padded(self._typed(longer, block.dtype, self._dtype), 0)

    def _padded(self, view: View, extra_keys: Size) -> View:
        """Zeros change neither a product over the head, nor a sum of hidden keys' values."""
        order = (0, 1, 2, 3) if view.is_plain else _SWAP
        changes = self._route.changes
        extra = _shortfall(view.shape[3]) if changes.pads_heads else 0
        if changes.padded_head is not None:
            extra = changes.padded_head - view.shape[3]
        view = self._builder.padded(view.transpose(order), 3, extra, self._dtype)
        return self._builder.padded(view, order.index(2), extra_keys, self._dtype).transpose(order)

    def _repeated(self, view: View) -> View:
        if not self._route.changes.repeats_heads:
            return view
        batch, heads, *rest = view.axes
        return view.with_axes(
            (batch, (*heads, Factor(self._block.heads // self._block.kv_heads, 0)), *rest)
        )

    def _stacked(self, view: View) -> View:
        batch, _, queries, last = view.shape
        group = self._block.heads // self._block.kv_heads
        return view.reshape((batch, self._block.kv_heads, group * queries, last))

    def _bias_view(
        self, period: Block, extra_keys: Size, extra_tokens: Size
    ) -> tuple[View, Tensor | None]:
        """Return the bias of `period`, and the factor for each row of the block's output."""
        block, builder = self._block, self._builder
        bias = biases.prepared(builder, period, self._dtype, extra_keys + extra_tokens)
        bias = biases.with_more_queries(builder, bias, extra_tokens)
        has_key = None
        if flags := biases.row_factor(builder, block):
            has_key = Tensor(biases.as_view(builder, flags, self._dtype), self._dtype)
        view = biases.as_view(builder, bias, self._dtype)
        view = view.expand(
            (bias.shape[0], block.heads, block.queries + extra_tokens, bias.shape[3])
        )
        return self._stacked(view) if self._route.changes.stacks_groups else view, has_key

    def _bias(self, extra_keys: Size, extra_tokens: Size) -> tuple[ir.Value, Tensor | None]:
        block, builder = self._block, self._builder
        repeats, period = biases.without_repeats(block)
        view, has_key = self._bias_view(period, extra_keys, extra_tokens)
        shared = () if self._route.changes.expands_bias else (0, 1)
        if repeats == 1:
            return builder.view(
                view.expand((block.batch, *view.shape[1:])).narrowed(shared)
            ), has_key
        once = builder.view(view.narrowed(shared[1:]))
        return builder.op("Tile", once, builder.shape((repeats, 1, 1, 1))), has_key

    def _finished(self, output: View, has_key: Tensor | None) -> View:
        block = self._block
        shape = (block.batch, block.heads, block.queries, block.value_size)
        output = output.reshape((*shape[:3], output.shape[3]))
        if output.shape != shape:
            output = self._through(
                output, lambda value, _: self._builder.slice(value, 3, 0, shape[3]), shape
            )
        if has_key is not None:
            output = self._times(output, has_key)
        return self._typed(output, self._dtype, block.dtype)


def _twice(view: View) -> View:
    batch, heads, keys, size = view.axes
    return view.with_axes((batch, heads, (Factor(2, 0), *keys), size))


def _shortfall(size: Size) -> Size:
    return sizes.derive("floor", size + ALIGNMENT - 1, ALIGNMENT) * ALIGNMENT - size


def replacements(builder: Builder, block: Block, emitted: Emitted) -> dict[ir.Value, ir.Value]:
    """Return what replaces each result of `block`, and each of its presents."""
    by_token = emitted.output.transpose(_SWAP)
    found = replacements_for(builder, block.results, by_token, block.dtype)
    presents = block.cache.present if block.cache else ()
    return found | dict(zip(presents, emitted.present, strict=True))
