import pytest
import torch

from tandem.errors import TandemError
from tandem.launch.group import using_device

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by downloading "
    "and installing a new version."
)


@pytest.fixture(autouse=True)
def _one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


@pytest.mark.parametrize(
    ("cuda", "error", "message"),
    [
        ("13.0", TOO_OLD, r"too old \(found version 12040\)\. This .* driver 580 or newer.* a CUDA 12 build"),
        ("12.6", TOO_OLD, r"driver 525 or newer; .* Update the driver\.$"),
        ("13.0", "CUDA unknown error.", r"CUDA unknown error\. Check `nvidia-smi`"),
    ],
)
def test_a_driver_that_cannot_start_gets_a_message(monkeypatch, cuda, error, message):
    def refuse(_):
        raise RuntimeError(error)

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(TandemError, match=message), using_device(0, None):
        pass


def test_a_scripts_tf32_is_off_for_the_run_and_on_again_afterwards():
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    try:
        with using_device(0, None):
            assert (matmul.fp32_precision, matmul.allow_tf32) == ("ieee", False)
        assert (matmul.fp32_precision, matmul.allow_tf32) == ("tf32", True)
    finally:
        matmul.allow_tf32 = False
