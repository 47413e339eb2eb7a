"""Converting a model, and looking at the result."""

import copy

import numpy as np
import onnx
import onnx_ir as ir

from onnx_sdpa_fuse import FuseSdpaPass, verify
from onnx_sdpa_fuse.backends.devices.providers import HOST
from onnx_sdpa_fuse.check.calibration.true_float16 import TrueFloat16
from tests.support import nodes, session


def converted(model, *, inputs=None, **options):
    """The verified float16 model, and its report."""
    result = FuseSdpaPass(float16=True, inputs=inputs, **options)(
        ir.from_proto(copy.deepcopy(model))
    )
    half = ir.to_proto(result.model)
    verification = verify(model, half, inputs=inputs)
    assert verification.passed, verification
    assert not verification.judged_by_blocks
    return half, result.report


def kept(report):
    return {each.name: each.reason for each in report.float16.kept_in_float32}


def _name(dtype):
    return onnx.helper.tensor_dtype_to_np_dtype(dtype).name


def stored_types(model):
    return {each.name: _name(each.data_type) for each in model.graph.initializer}


def float16_interface(model):
    values = (*model.graph.input, *model.graph.output)
    return [each.name for each in values if _name(each.type.tensor_type.elem_type) == "float16"]


def cast_pairs(model):
    casts = {node.output[0]: node for node in nodes(model.graph) if node.op_type == "Cast"}
    floats = {name for name, node in casts.items() if _name(node.attribute[0].i)[:5] == "float"}
    return [name for name in floats if casts[name].input[0] in floats]


def error_in_true_float16(model, half, feed, scratch):
    """The largest error of the first output, as a share of its largest value."""
    want = session(model, optimise=False).run(None, feed)[0]
    outputs = TrueFloat16.of(ir.from_proto(half), HOST, scratch).run(feed)
    got = outputs[model.graph.output[0].name]
    return np.abs(got - want).max() / np.abs(want).max()
