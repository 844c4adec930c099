import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tandem.kernels import gpu

# Bytes in each thread. Attention spills the most; a kernel whose tiles do not suit the GPU spills thousands.
MOST_SPILLED = {"80": 320, "89": 320, "90": 32}


def launched_kernels():
    paths = Path(gpu.__file__).parent.glob("*.py")
    return [name for path in paths for name in re.findall(r"(?<!def )launch\(\s*(\w+),", path.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("capability", MOST_SPILLED)
def test_every_kernel_compiles_in_bfloat16(capability):
    """In a process of its own, where nothing has been prepared for the interpreter."""
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), capability, "qwen3"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert len({entry["kernel"] for entry in found}) == len(launched_kernels()) > 10
    for entry in found:
        assert entry["binary"] and not entry["atomics"] and entry["shared"] <= 99 * 1024, entry
        assert entry["tensor_cores"] == bool(re.search("matmul|attention(?!.*merge)", entry["kernel"])), entry
        assert entry["spilled"] <= MOST_SPILLED[capability], entry
        if entry["tensor_cores"]:
            assert entry["asynchronous_loads"] and entry["hopper_instructions"] == (capability == "90"), entry
