"""Find the kernels of a plugin provider, whose registry onnxruntime does not list.

Each operator is offered to it as one node, in each version and type, with the CPU ruled out.
"""

import itertools
import re
from collections import defaultdict

import onnx
import onnxruntime as ort
from onnx import helper

from onnx_sdpa_fuse.graph.opsets import OLDEST

_REGISTRY = ort.capi.onnxruntime_pybind11_state
# A kernel is made only after its node is placed, and may then dislike the made-up attributes.
_FAILS_IN_ITS_KERNEL = re.compile("OpKernelInfo")
_OTHER_TYPES = ("int64", "int32", "uint8", "bool", "float")
_BRANCH = onnx.parser.parse_graph("g () => (float y) {y = Constant<value=float {1}>()}")
_BY_KIND = {"INT": 1, "INTS": [1], "FLOAT": 1.0, "FLOATS": [1.0], "STRING": "", "GRAPH": _BRANCH}
_BY_NAME = {"equation": "i", "num_outputs": 1, "kernel_shape": [1, 1]}


def kernels(device, types):
    """Yield the name, the version and those of `types` that `device` takes, for each schema."""
    versions = defaultdict(dict)
    for schema in _REGISTRY.get_all_operator_schema():
        if schema.domain in ("", "com.microsoft") and schema.inputs:
            versions[f"{schema.domain}.{schema.name}".lstrip(".")][schema.since_version] = schema
    for name, schemas in sorted(versions.items()):
        first = max((each for each in schemas if each <= OLDEST), default=0)
        for version in sorted(each for each in schemas if each >= first):
            yield name, version, [e for e in types if _takes(device, schemas[version], e)]


def _takes(device, schema, dtype):
    return any(_is_placed(device, model) for model in _models(schema, dtype))


def _models(schema, dtype):
    """Yield a node with `dtype` as its data, for each likely type of its other inputs."""
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    inputs = [each.typeStr for each in schema.inputs[: max(schema.min_input, 1)]]
    main = "T" if "T" in inputs else inputs[0]
    choices = {
        name: [
            each
            for each in ([dtype] if name == main else dict.fromkeys((dtype, *_OTHER_TYPES)))
            if f"tensor({each})" in allowed.get(name, [name])
        ]
        for name in inputs
    }
    for chosen in itertools.product(*choices.values()):
        types = dict(zip(choices, chosen, strict=True))
        for shape in (None, [None] * 4):  # An operator on images may need to know its rank.
            yield _model(schema, [types[name] for name in inputs], shape)


def _model(schema, types, shape):
    inputs = [
        helper.make_tensor_value_info(f"x{at}", getattr(onnx.TensorProto, each.upper()), shape)
        for at, each in enumerate(types)
    ]
    outputs = [helper.make_empty_tensor_value_info(f"y{at}") for at in range(schema.min_output)]
    attributes = {
        name: _BY_NAME.get(name, _BY_KIND.get(each.type.name))
        for name, each in schema.attributes.items()
        if each.required or name in _BY_NAME
    }
    ends = ([each.name for each in values] for values in (inputs, outputs))
    node = helper.make_node(schema.name, *ends, domain=schema.domain, **attributes)
    opsets = {"": max(schema.since_version, OLDEST), "com.microsoft": 1}
    return helper.make_model(
        helper.make_graph([node], "probe", inputs, outputs),
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        ir_version=10,
    )


def _is_placed(device, model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([device], {"preserveDevice": "1"})
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        return bool(_FAILS_IN_ITS_KERNEL.search(str(error)))
    # onnxruntime writes out an operator that has no kernel, if the standard says how.
    parts = session.get_provider_graph_assignment_info()
    return model.graph.node[0].op_type in (node.op_type for e in parts for node in e.get_nodes())
