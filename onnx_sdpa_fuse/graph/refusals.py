"""Why a part of a graph stays as it is."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnx_sdpa_fuse.errors import UnprovenError
from onnx_sdpa_fuse.graph.queries import label


class Refusal(Exception):
    """Names the node that stopped a rewrite, and gives the user a sentence on why."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node
        self.reason = reason


def unproven(node: ir.Node, error: UnprovenError) -> Refusal:
    return Refusal(node, f"It is unproven: {error.reason}.")


@contextlib.contextmanager
def blaming(node: ir.Node) -> Iterator[None]:
    """Turn whatever cannot be proven within the block into a refusal at `node`."""
    try:
        yield
    except UnprovenError as error:
        is_named = label(node) in error.reason
        reason = error.reason if is_named else f"At {label(node)}, {error.reason}"
        raise Refusal(node, f"{reason}.") from error
