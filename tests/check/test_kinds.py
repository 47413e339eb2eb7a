"""A profile's operators fall into kinds of work."""

from onnx_sdpa_fuse.check.timing.kinds import kind_of_work
from onnx_sdpa_fuse.check.timing.profiling import KindTime, OperatorTime, by_kind
from onnx_sdpa_fuse.operators import FUSED, GROUP_ROUTER


def test_every_fused_operator_has_a_kind():
    without = {name for name in FUSED if kind_of_work(name.rpartition(".")[2]) == "other"}
    assert without == {GROUP_ROUTER}


def test_the_operators_of_a_kind_add_up():
    shares = {"MatMul": 0.375, "Slice": 0.25, "Pad": 0.25, "Unheard": 0.125}
    assert by_kind([OperatorTime(*each) for each in shares.items()]) == (
        KindTime("copies", 0.5, ("Slice", "Pad")),
        KindTime("products", 0.375, ("MatMul",)),
        KindTime("other", 0.125, ("Unheard",)),
    )
