import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tandem.kernels import gpu
from tandem.kernels.gpu.matmul import SAME_ORDER_WHEN_DECODED

# Bytes in each thread. Attention spills the most; a kernel whose tiles do not suit the GPU spills thousands.
MOST_SPILLED = {"80": 320, "89": 320, "90": 32, "100": 320, "120": 320}
SHARED_KIB = {"100": 227}  # every other GPU since Ampere has at least 99


def launched_kernels():
    paths = Path(gpu.__file__).parent.glob("*.py")
    return [name for path in paths for name in re.findall(r"(?<!def )launch\(\s*(\w+),", path.read_text())]


def compiled(capability, case):
    """In a process of its own, where nothing has been prepared for the interpreter."""
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), capability, case]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert len({entry["kernel"] for entry in found}) == len(launched_kernels()) > 10
    for entry in found:
        assert entry["binary"] and not entry["atomics"] and entry["shared"] <= SHARED_KIB.get(capability, 99) * 1024, (
            entry
        )
    return found


@pytest.mark.slow
@pytest.mark.parametrize("capability", MOST_SPILLED)
def test_every_kernel_compiles_in_bfloat16(capability):
    for entry in compiled(capability, "qwen3"):
        assert entry["tensor_cores"] == bool(re.search("matmul|attention(?!.*merge)", entry["kernel"])), entry
        assert entry["spilled"] <= MOST_SPILLED[capability], entry
        if entry["tensor_cores"]:
            assert entry["asynchronous_loads"] and entry["hopper_instructions"] == (capability == "90"), entry
            assert not entry["narrow_stores"], entry
        if entry["kernel"].endswith("._matmul"):
            assert entry["operands_in_registers"] != (int(capability) // 10 in SAME_ORDER_WHEN_DECODED), entry


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "120"])
def test_every_kernel_compiles_in_float32_in_which_the_start_up_check_begins(capability):
    """That takes no tensor cores, which is where GPUs differ most. So the oldest and the newest stand for all."""
    assert not any(entry["tensor_cores"] for entry in compiled(capability, "float32"))
