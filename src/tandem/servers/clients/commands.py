"""The command and environment that start each engine's server."""

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from tandem.config.adapters import base_of, lineage
from tandem.config.rollout import RolloutConfig
from tandem.config.schema import Config
from tandem.system.child import python_path
from tandem.system.network import LOOPBACK, interface_of, is_loopback
from tandem.types import DeviceAssignment

STANDALONE = Path(__file__).parent.with_name("standalone")
SERVED_NAME = "policy"
VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Command:
    """A command line, with the environment variables to set for it."""

    words: list[str]
    variables: dict[str, str]
    grace: float = 5.0  # seconds between SIGTERM and SIGKILL, in which an engine removes its shared memory


def interpreter(config: Config) -> str:
    """The Python that runs the servers."""
    return os.path.expanduser(config.generator.python or sys.executable)  # noqa: PTH111


def filters_in_use(rollout: RolloutConfig) -> list[str]:
    """List the keys that are set and change which tokens are drawn, but must not change their log-probabilities."""
    neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    return [key for key, value in neutral.items() if getattr(rollout, key) != value]


def sends_adapter(config: Config) -> bool:
    """Whether vLLM or SGLang is to be sent just the LoRA adapter. They take one only from a folder.

    Where the model is itself an adapter, they start on its base model, and are sent whole weights. So too where
    the base is quantized: they start on the original, to which the adapter does not belong.
    """
    same_base = not base_of(config.model) and not config.model.quantize
    return config.lora is not None and config.generator.weight_sync != "broadcast" and same_base


def builtin_command(config: Config, file: Path, assignment: DeviceAssignment, port: int) -> Command:
    """Build the command that starts `tandem serve` on a config file."""
    words = [interpreter(config), "-P", "-m", "tandem", "serve", str(file), f"--port={port}"]
    words += [f"--run.threads={assignment.threads}"] if assignment.threads else []
    imports = {} if config.generator.python else {"PYTHONPATH": python_path()}
    return Command(words, _device_variables(assignment) | imports, grace=0.0)


def engine_command(
    config: Config, assignment: DeviceAssignment, host: str, port: int, *, sleeps: bool = False
) -> Command:
    """Build the command that starts vLLM or SGLang. With `sleeps` it shares its devices with the trainer."""
    model = lineage(config.model)[-1]
    generator = config.generator
    dtype = model.dtype_on(gpu=bool(assignment.devices))
    command = {"vllm": _vllm, "sglang": _sglang}[generator.engine](
        config, on_gpu=bool(assignment.devices), sleeps=sleeps
    )
    flags = [f"--host={host}", f"--port={port}", f"--dtype={dtype}", f"--served-model-name={SERVED_NAME}"]
    flags.append(f"--tensor-parallel-size={generator.parallel.tensor}")
    if model.revision != "main":
        flags.append(f"--revision={model.revision}")
    # Left alone, both find their own address by routing to a public one. Their workers are all on this machine.
    defaults = {"VLLM_HOST_IP": LOOPBACK, "SGLANG_HOST_IP": LOOPBACK, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    if is_loopback(host) and sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    elif interface := interface_of(host):  # or SGLang's weight group listens where the machine's name resolves
        defaults["GLOO_SOCKET_IFNAME"] = interface
    variables = {name: os.environ.get(name, value) for name, value in (defaults | command.variables).items()}
    for name in ("no_proxy", "NO_PROXY"):  # SGLang calls its own routes, with the token
        variables[name] = ",".join(filter(None, [os.environ.get(name), LOOPBACK, "localhost", host]))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STANDALONE), os.environ.get("PYTHONPATH")]))
    python = interpreter(config)
    if os.sep in python:  # as if its environment were active: engines run its tools, such as ninja
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    return Command([python, "-P", *command.words, *flags, *generator.args], variables | _device_variables(assignment))


def _vllm(config: Config, on_gpu: bool, sleeps: bool) -> Command:
    # Raw ones come before the temperature and processed ones after the filters. No run is allowed to use both.
    logprobs = "raw_logprobs" if config.rollout.temperature == 1 else "processed_logprobs"
    model = lineage(config.model)[-1]
    words = ["-m", "vllm.entrypoints.cli.main", "serve", model.name, f"--logprobs-mode={logprobs}"]
    words += ["--generation-config=vllm", f"--max-num-seqs={config.generator.max_batch_size}"]
    words += ["--worker-extension-cls=tandem_transfer.VllmWorker", "--middleware=tandem_guard.Guard"]
    words += ["--disable-uvicorn-access-log", "--language-model-only"]
    # Left alone, it refuses to start unless its cache holds the model's whole context.
    words += [f"--max-model-len={config.generator.max_context_tokens or 'auto'}"]
    variables = {"VLLM_SERVER_DEV_MODE": "1"}
    if config.lora and sends_adapter(config):
        rank = next((rank for rank in VLLM_LORA_RANKS if rank >= config.lora.rank), config.lora.rank)
        words += ["--enable-lora", f"--max-lora-rank={rank}"]
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if not on_gpu:
        words += ["--enforce-eager"]
        variables |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        variables["VLLM_CPU_KVCACHE_SPACE"] = str(math.ceil(config.generator.cache_gb or 2))
    else:
        words += ["--enable-sleep-mode"] if sleeps else []
        words += _memory("--gpu-memory-utilization", config, sleeps)
    return Command(words, variables)


def _sglang(config: Config, on_gpu: bool, sleeps: bool) -> Command:
    model = lineage(config.model)[-1]
    words = ["-m", "tandem_sglang", f"--model-path={model.name}", "--sampling-defaults=openai"]
    words += [f"--max-running-requests={config.generator.max_batch_size}", "--log-level-http=warning"]
    words += ["--sleep-on-idle"]  # or it spins on a core that the trainer needs
    variables = {}
    if config.lora and sends_adapter(config) and on_gpu:  # its adapters need pinned memory
        words += ["--enable-lora", f"--max-lora-rank={config.lora.rank}", "--max-loras-per-batch=2"]
        words += ["--lora-target-modules", *(name.rpartition(".")[2] for name in config.lora.target_modules or ["all"])]
    if not on_gpu:
        words += ["--device=cpu", "--attention-backend=torch_native", "--sampling-backend=pytorch"]
        words += ["--disable-overlap-schedule", "--max-total-tokens=32768"]  # or its cache takes most of the memory
        variables["SGLANG_USE_CPU_ENGINE"] = "1"
    else:
        words += ["--enable-memory-saver", "--enable-weights-cpu-backup"] if sleeps else []
        words += _memory("--mem-fraction-static", config, sleeps)
        if not sleeps:  # it sets this to 0 unless it is there, and a broadcast needs the trainer's value, even none
            variables["NCCL_CUMEM_ENABLE"] = ""
    return Command(words, variables)


def _memory(flag: str, config: Config, sleeps: bool) -> list[str]:
    fraction = config.generator.reserved_fraction(shared=sleeps)
    return [f"{flag}={fraction}"] if fraction else []


def _device_variables(assignment: DeviceAssignment) -> dict[str, str]:
    threads = {"OMP_NUM_THREADS": str(assignment.threads)} if assignment.threads else {}
    # vLLM takes an empty list to mean that its GPUs are yet to come.
    return {"CUDA_VISIBLE_DEVICES": ",".join(assignment.devices) or "-1", **threads}
