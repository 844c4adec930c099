"""What the start-up check does for bfloat16 on a CPU, where only the matrix products differ from those of float32."""

import torch
from torch import Tensor

from tandem.errors import Unsupported
from tandem.kernels import Kernels
from tandem.kernels.compact import compact

ROWS, DEPTH, COLUMNS = 301, 602, 75  # enough rows for the tiles of training, and sizes that fill no tile
DECODED_ROWS = (1, 16, 32)  # one for each tile of decoding
TOLERANCE = 1e-5  # float32 sums are about 1e-7 away, and inputs that were rounded wrongly about 1e-3


@torch.inference_mode(False)
@torch.enable_grad()
def check_bfloat16_products(kernels: Kernels) -> None:
    """Compare a linear layer and its gradients with float64, and decoding with training. Raises `Unsupported`."""

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return kernels.linear(x, weight, None)

    generator = torch.Generator().manual_seed(0)
    shapes = (ROWS, DEPTH), (COLUMNS, DEPTH), (ROWS, COLUMNS)
    x, weight, dy = (torch.randn(shape, generator=generator, dtype=torch.float32).requires_grad_() for shape in shapes)
    y = linear(x, weight)
    found = y.detach(), *torch.autograd.grad(y, (x, weight), dy)

    a, b, c = (part.detach().bfloat16().double() for part in (x, weight, dy))
    for ours, expected in zip(found, (a @ b.T, c @ b, c.T @ a), strict=True):
        if not (error := float((ours - expected).norm() / expected.norm())) <= TOLERANCE:
            raise Unsupported(f"this processor's bfloat16 products came out {error:.1e} away from those of float64")
    if not all(torch.equal(linear(x[:rows], compact(b.bfloat16())), y[:rows]) for rows in DECODED_ROWS):
        raise Unsupported("this processor's bfloat16 products gave different bits in decoding and in training")
