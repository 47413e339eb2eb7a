"""The report as callers get it."""

import dataclasses
from typing import Any

from onnx_sdpa_fuse.report import text
from onnx_sdpa_fuse.report.data import ReportData

REPORT_VERSION = 1


class Report(ReportData):
    @property
    def all_fused(self) -> bool:
        """Whether no attention is left written out."""
        return not any(each.is_attention for each in self.unfused)

    def to_dict(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return text.render(self)
