"""What the command has found for one model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from onnx_sdpa_fuse.check.judging.verification import Verification
from onnx_sdpa_fuse.check.timing.benchmark import Benchmark
from onnx_sdpa_fuse.report.report import REPORT_VERSION, Report


@dataclass
class Outcome:
    name: str
    report: Report | None = None
    verification: Verification | None = None
    benchmark: Benchmark | None = None
    refusal: str | None = None  # Why there is no report.
    size: int | None = None  # Of the result, in bytes, if it was written anywhere.

    def to_dict(self) -> dict[str, Any]:
        checks = {"verification": self.verification, "benchmark": self.benchmark}
        report = self.report.to_dict() if self.report else {"version": REPORT_VERSION}
        report |= {"refusal": self.refusal} if self.refusal else {}
        return report | {name: dataclasses.asdict(each) for name, each in checks.items() if each}
