"""What the tool makes of one export: a row of the census."""

import functools
import re
from collections import Counter

import onnx
import onnx_ir as ir

from onnx_sdpa_fuse import FuseError, FuseSdpaPass, analyze, verify
from onnx_sdpa_fuse.check.judging.verification import caveats

from .simplifiers import simplified
from .table import REAL_SIZES
from .traffic import traffic_of


def survey(path, simplifiers=()):
    row = {"exporter": ir.load(path).metadata_props["exporter"]}
    row |= _attempt(_plain, path, "verdict") | _attempt(_fast, path, "fast")
    for name in simplifiers:
        row |= _attempt(functools.partial(_after, name), path, name)
    return row


def _attempt(step, path, field):
    try:
        return step(path)
    except FuseError as error:
        return {field: f"refused: {_without_folders(str(error))}"}
    except Exception as error:  # One bug must not end the sweep. The summary lists it as one.
        return {field: f"crashed: {_without_folders(repr(error))}"}


def _without_folders(message):
    return re.sub(r"/\S*/(?=[\w.-]+\.(onnx|h)\b)", "", message)


def _after(simplifier, path):
    return {simplifier: _forms(analyze(onnx.load(simplified(path, simplifier), "protobuf")))}


def _forms(report):
    """Count the blocks by their masks, and the rotary embeddings that are fused with them."""
    rotations = (each.kind for each in report.rewrites if each.kind == "rotary embedding")
    return dict(Counter([*(block.mask for block in report.fused), *rotations]))


def _plain(path):
    model = ir.load(path)
    report = FuseSdpaPass()(model).report
    left = [each for each in report.unfused if each.is_attention]
    row = {
        "found": len(report.fused) + len(report.kept) + len(left),
        "fused": len(report.fused) + len(report.kept),
        "forms": _forms(report),
        "left": _reasons(left),
        "not_attention": _reasons(each for each in report.unfused if not each.is_attention),
        "near_misses": sorted({f"{each.kind}: {each.reason}" for each in report.near_misses}),
    }
    return row | _attempt(lambda original: _verdict(original, model), path, "verdict")


def _reasons(unfused):
    return sorted({each.reason for each in unfused})


def _verdict(original, fused):
    found = verify(original, fused)
    verdict = "passed" if found.passed else f"failed: {found.problem}"
    return {"verdict": verdict, "caveats": caveats(found)}


def _fast(path):
    model = ir.load(path)
    report = FuseSdpaPass(fast=True)(model).report
    moved = traffic_of(model, REAL_SIZES)
    return {
        "fast": "float16" if report.float16 else "float32",
        "declined": sorted(
            {
                _without_folders(f"{e.kind}: {e.reason}")
                for e in (*report.declined, *report.left_layers)
            }
        ),
        "fused_by_fast": len(report.fused) + len(report.kept),
        "bytes": moved.by_operator,
        "repeated_bytes": moved.repeated,
        "unsized_nodes": moved.unsized,
    }
