"""What holds for a block besides its own graph, and the refusals that every route shares."""

from onnx_sdpa_fuse.attention.block import Block
from onnx_sdpa_fuse.backends.kernels import LARGEST_GRID, exceeds_the_grid, is_aligned
from onnx_sdpa_fuse.graph.queries import ancestors, record_of
from onnx_sdpa_fuse.graph.refusals import Refusal
from onnx_sdpa_fuse.options import Options
from onnx_sdpa_fuse.rewriting.analyses import Analyses
from onnx_sdpa_fuse.routes.plan import Context
from onnx_sdpa_fuse.symbolic import sizes
from onnx_sdpa_fuse.symbolic.sizes import Size

# Below this many scores for each head, a guard costs more than a bias does.
_FEWEST_GUARDED_SCORES = 128 * 128


def context_of(
    block: Block, analyses: Analyses, *, mask_readers: int, sorts_tokens: bool = False
) -> Context:
    options, backend = analyses.options, analyses.backend
    is_static = all(isinstance(size, int) for size in (block.queries, block.keys))
    is_static = is_static and not _depends_on_data(block.batch)
    is_steady = options.lengths == "steady" or (options.lengths == "auto" and is_static)
    # Cross attention beside a shared cache: each step of a sequence has the same lengths.
    is_decoding = bool(options.shared_cache) and analyses.interface.shared_cache is not None
    is_steady = is_steady or (is_decoding and options.lengths == "auto")
    may_guard = options.guards and backend.is_onnxruntime and not is_decoding
    may_guard = may_guard and not analyses.has_joined_layers
    return Context(
        backend=backend,
        is_steady=is_steady,
        guards=may_guard and _guard_pays(block, analyses, is_steady, mask_readers > 1),
        mask_readers=mask_readers,
        sorts_tokens=sorts_tokens,
        is_decoding=is_decoding,
        needs_gain=not backend.device.always_gains and options.target == "auto",
        opset=analyses.opset,
        opset_objection=analyses.opset_objection,
    )


def _depends_on_data(size: Size) -> bool:
    """Whether `size` changes with every batch, as the number of real tokens does."""
    sources = (symbol.source for symbol in sizes.symbols(size) if symbol.source is not None)
    return any(record_of(node).waits_for_data for node in ancestors(sources))


def check_can_be_fused(block: Block, options: Options) -> None:
    """Refuse a block that no operator takes, or that the user has ruled out."""
    if options.strict_scale and (not block.has_default_scale or block.query_scales):
        scale = "known only at run time or per head" if block.query_scales else f"{block.scale:.6g}"
        raise Refusal(
            block.node, f"Its scale is {scale}, not 1/sqrt(d). Drop --strict-scale to fuse it."
        )
    if exceeds_the_grid(block.batch):  # The result must run on CUDA, whatever it is tuned for.
        reason = f"Its batch of {block.batch} is above the {LARGEST_GRID:,} that CUDA kernels take."
        raise Refusal(block.node, reason)


def _guard_pays(block: Block, analyses: Analyses, is_steady: bool, shares_mask: bool) -> bool:
    """On a device, a guard costs a dozen small kernels and one wait, once per run."""
    if analyses.options.target == "gqa":
        return True
    if not analyses.backend.device.guard_waits:
        return not shares_mask  # The CPU would hold the weights of all those layers twice.
    if analyses.backend.device.takes_any_bias:  # Fixed sizes keep a run fit for capture.
        has_if = analyses.backend.device.provider.runs("If", None, analyses.opset)
        return has_if and not all(isinstance(size, int) for size in block.shape)
    if block.cache or block.has_fixed_cache:
        return True
    scores = block.queries * block.keys
    if isinstance(scores, int) and scores < _FEWEST_GUARDED_SCORES:
        return False
    band = block.mask.band
    is_causal = block.mask.resembles == "causal" or (band is not None and band.offset is not None)
    has_cudnn = block.precision in analyses.backend.device.planned
    has_fast_bias = is_steady and has_cudnn and is_aligned(block.queries)
    return shares_mask or is_causal or not has_fast_bias
