"""Which models of a folder get a shared cache, and how the others then work with them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_sdpa_fuse.check.running.shared_cache import CacheLayout
from onnx_sdpa_fuse.files import folders, loading
from onnx_sdpa_fuse.graph.queries import kind
from onnx_sdpa_fuse.interface.buffers import find_shared_cache
from onnx_sdpa_fuse.rewriting.analyses import analyses_of

_SEVERAL_TOKENS = "With transformers' exporter, pass multi_token_decode=True"
# The tools that feed a growing cache, by how they start the name of a past.
_RUNNERS = {
    "past_key_values.": "optimum's ORTModel or transformers.js",
    "input.": "transformers' ExportedModel",
}


class Sharing:
    """Only a folder of several models has objections. One alone gets its cache shared, or fails."""

    def __init__(self, root: Path, models: Sequence[Path]) -> None:
        self._root, self._models = root, models
        self._fixed_pasts: dict[Path, int | None] = {}
        self._prompts: dict[Path, set[str]] = {}  # The growing caches that each only gives.
        self._steps: dict[Path, tuple[set[str], bool]] = {}  # And whether it takes just one token.
        self._runners: dict[Path, str] = {}  # The tool that no longer runs each.
        self._with_a_merged_decoder: set[Path] = set()  # Folders. optimum prefers that model.

    def objection(self, path: Path, model: ir.Model) -> str:
        """Say why `model` keeps its growing cache; empty if it need not."""
        if _is_merged(model):
            self._with_a_merged_decoder.add(path.parent)
            return f"{path.as_posix()} is a merged decoder, so it keeps its growing cache."
        own = folders.caches_of(model)
        if own.taken and (past := self._fixed_past(path)):
            return (
                f"Warning: {path.as_posix()} was exported for a past of exactly {past:,}, so its"
                f" cache is not shared. {_SEVERAL_TOKENS}."
            )
        beside = (each for each in self._models if each.parent == path.parent and each != path)
        if own.given and not own.taken and (step := next(filter(self._fixed_past, beside), None)):
            return f"{path.as_posix()} keeps the cache that {step.as_posix()} takes."
        return ""

    def _fixed_past(self, path: Path) -> int | None:
        if path not in self._fixed_pasts:
            self._fixed_pasts[path] = _fixed_past(loading.load(self._root / path))
        return self._fixed_pasts[path]

    def add(self, path: Path, result: ir.Model) -> None:
        shared = find_shared_cache(result)
        for start, runner in _RUNNERS.items():
            if shared and shared.buffers[0].past.startswith(start):
                self._runners[path] = runner
        if len(self._models) > 1:
            self._add_step_or_prompt(path, result)

    def _add_step_or_prompt(self, path: Path, result: ir.Model) -> None:
        caches, layout = folders.caches_of(result), CacheLayout(result)
        if layout.buffers:
            (tokens,) = (each for each in result.graph.inputs if each.name == layout.tokens)
            self._steps[path] = set(caches.taken), list(tokens.shape or ())[1:2] == [1]
        elif layout.capacity is None:
            self._prompts[path] = set(caches.given)

    def notices(self) -> Iterator[str]:
        for path, runner in self._runners.items():
            if path.parent not in self._with_a_merged_decoder:
                name = path.as_posix() if path.name else "The result"
                yield (
                    f"{name} no longer runs in {runner}, whose cache grows. For that tool, leave"
                    " out --shared-cache."
                )
        for step, (taken, takes_one_token) in self._steps.items():
            for prompt, given in self._prompts.items():
                if prompt.parent == step.parent and given & taken:
                    how = f", one token at a time. {_SEVERAL_TOKENS}" if takes_one_token else ""
                    yield (
                        f"The cache that {prompt.as_posix()} gives does not fit the buffers. Give"
                        f" the prompt to {step.as_posix()} instead{how}."
                    )


def _is_merged(model: ir.Model) -> bool:
    """Whether one `If` holds the first step and the later ones, as optimum merges decoders."""
    producers = {value.producer() for value in model.graph.outputs}
    return len(model.graph.outputs) > 1 and [kind(each) for each in producers] == ["If"]


def _fixed_past(model: ir.Model) -> int | None:
    """Return the length of a past that the export takes for a constant, if it has such a past."""
    shapes = (value.shape for value in model.graph.inputs)
    if not any(shape and len(shape) == 4 and shape.is_static(2) for shape in shapes):
        return None  # Most models are spared a search for blocks.
    pasts = (block.past for block in analyses_of(model).blocks if block.cache)
    return next((past for past in pasts if isinstance(past, int)), None)
