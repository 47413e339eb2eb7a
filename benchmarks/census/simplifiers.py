"""The simplifiers that many published models have been through."""

import onnx


def _onnxslim(model):
    import onnxslim

    return onnxslim.slim(model)


def _onnxsim(model):
    import onnxsim

    return onnxsim.simplify(model)[0]


SIMPLIFIERS = {"onnxslim": _onnxslim, "onnxsim": _onnxsim}


def simplified(path, simplifier):
    """Return the path of a simplified copy beside `path`, which is made only once."""
    result = path.with_suffix(f".{simplifier}")
    if not result.exists():
        content = SIMPLIFIERS[simplifier](onnx.load(path)).SerializeToString()
        partial = path.with_suffix(".partial")
        partial.write_bytes(content)
        partial.rename(result)
    return result
