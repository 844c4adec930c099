"""What the preloaded process of preloaded.py imports, so that its forks need not."""

import gc
import importlib
import pkgutil

gc.disable()

import tandem  # noqa: E402
from tests.support import load_kernels  # noqa: E402

LIBRARIES = [
    "datasets",
    "peft",
    "pytest",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.trainer_callback",
]
NOT_IMPORTED = ("tandem.__main__", "tandem.kernels.gpu", "tandem.servers.standalone", "tandem.starter")

own = [module.name for module in pkgutil.walk_packages(tandem.__path__, "tandem.")]
for name in LIBRARIES + own:
    if not name.startswith(NOT_IMPORTED):
        importlib.import_module(name)
load_kernels()

gc.freeze()  # or a collection in a fork would copy every page
gc.enable()
