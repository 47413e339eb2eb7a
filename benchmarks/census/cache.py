"""The folder of exports: NAME.onnx, or NAME.failed with the reason why there is none."""

import contextlib
import io
import warnings

import onnx_ir as ir

_EXPORTERS = ("script", "dynamo")


def exported(architecture, folder):
    """Return the path of the export, or None. If its own exporter fails, the other one is tried."""
    path, failed = (folder / f"{architecture.name}.{suffix}" for suffix in ("onnx", "failed"))
    if not path.exists() and not failed.exists():
        model, reasons = _export(architecture)
        if model is None:
            failed.write_text("; ".join(reasons))
        else:
            # An interrupted run must leave no half of a file.
            ir.save(model, partial := folder / f"{architecture.name}.partial", format="protobuf")
            partial.rename(path)
    return path if path.exists() else None


def failure(architecture, folder):
    return (folder / f"{architecture.name}.failed").read_text()


def _export(architecture):
    from .exports import export  # A full cache needs no torch.

    reasons = []
    for exporter in sorted(_EXPORTERS, key=lambda each: each != architecture.exporter):
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                model = export(architecture, exporter)
        except ImportError:
            raise  # A fault of this machine, which the cache must not remember.
        except Exception as error:  # Whatever another library raises is this model's result.
            cause = error.__cause__ or error
            first_line = str(cause).strip().partition("\n")[0]
            reasons.append(f"{exporter}: {type(cause).__name__}: {first_line[:200]}")
        else:
            model.metadata_props["exporter"] = exporter
            return model, reasons
    return None, reasons
