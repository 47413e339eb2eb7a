"""The kernels that a provider registers. `tools/kernel_tables.py` writes the files in `tables/`."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import onnx
import onnx_ir as ir


class _Kernel(NamedTuple):
    first: int
    last: int | None
    types: frozenset[ir.DataType]

    def serves(self, version: int) -> bool:
        """A kernel without a last version serves only the schema that it was written for."""
        return self.first <= version <= (self.last or self.first)


@dataclass(frozen=True)
class KernelTable:
    name: str

    @functools.cache  # noqa: B019, as the few tables live for ever.
    def has(self, operator: str, dtype: ir.DataType | None, opset: int | None) -> bool:
        """Whether a kernel takes `dtype` as its data in a model of `opset`. None means any."""
        return any(
            (dtype is None or dtype in kernel.types)
            and (opset is None or kernel.serves(_schema_version(operator, opset)))
            for kernel in _read(self.name).get(operator, ())
        )


@functools.cache
def _schema_version(operator: str, opset: int) -> int:
    """onnxruntime's own operators all have version 1."""
    is_standard = onnx.defs.has(operator, opset)
    return onnx.defs.get_schema(operator, opset).since_version if is_standard else 1


@functools.cache
def _read(name: str) -> dict[str, list[_Kernel]]:
    _source, *lines = (
        resources.files(__package__).joinpath(f"tables/{name}.txt").read_text().splitlines()
    )
    kernels = defaultdict(list)
    for operator, versions, *types in map(str.split, lines):
        first, last = versions.split("-")
        dtypes = frozenset(ir.DataType[each.upper()] for each in types)
        kernels[operator].append(_Kernel(int(first), int(last) if last else None, dtypes))
    return kernels
