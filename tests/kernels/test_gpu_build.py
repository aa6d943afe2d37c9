import json

import pytest

from tests import processes

pytest.importorskip("triton", reason="Triton has no build for this platform")


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_builds_without_spills_and_with_128_bit_loads(capability):
    report = json.loads(processes.output_of("-m", "tests.kernels.compile_report", capability))
    assert {row["target"] for row in report.values()} == {f"sm_{capability}"}
    assert {name: row for name, row in report.items() if row["spilled_bytes"]} == {}
    assert {name: row for name, row in report.items() if row["wide_loads"] < row["wide_loads_needed"]} == {}
