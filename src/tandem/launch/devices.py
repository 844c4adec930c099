"""Divides this machine between the trainer and the generator."""

import math
import os
from dataclasses import replace

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.launch import layouts
from tandem.launch.hardware import Hardware, this_machine
from tandem.launch.launcher import Launcher
from tandem.launch.layouts import count
from tandem.types import DeviceAssignment, Placement


def place(config: Config) -> Placement:
    """Decide which of this machine's devices train and which generate.

    Raises InputError for a layout that cannot run. Imports no PyTorch.
    """
    launcher = Launcher.find()
    ranks = launcher.local_size if launcher else config.trainer.parallel.processes
    return divide(config, this_machine(), ranks, tuple(config.generator.urls))


def leaves_layout_open(config: Config, hardware: Hardware) -> bool:
    """Whether it is for Tandem to spread a run over this machine's GPUs, as the config says nothing of a layout."""
    generator = config.generator
    is_set = config.trainer.parallel.processes > 1 or generator.urls or generator.placement == "separate"
    return not is_set and len(hardware.gpus) - len(reserved_gpus(config, hardware.gpus)) > 1


def visible_devices() -> tuple[str, ...]:
    """List this machine's GPUs as entries for CUDA_VISIBLE_DEVICES. There are none on a CPU."""
    return this_machine().gpus


def divide(config: Config, hardware: Hardware, ranks: int, urls: tuple[str, ...] = ()) -> Placement:
    """Divide one machine, present or planned, between `ranks` of the trainer's processes and the generator."""
    check_agreement(config)
    machines = config.trainer.parallel.processes // ranks
    reserved = () if urls else reserved_gpus(config, hardware.gpus)
    free = tuple(gpu for gpu in hardware.gpus if gpu not in reserved)
    if hardware.gpus and ranks > len(free):
        beside = f" beside the generator's {len(reserved)}" if reserved else ""
        raise InputError(
            f"trainer.parallel: {layouts.describe(config.trainer.parallel)} needs {ranks} GPUs here, and the trainer "
            f"can have {len(free)}{beside}. {layouts.suggest(config, machines * len(free))}"
        )
    layouts.check_trainer(config, machines * len(free) or math.inf)

    trainer = DeviceAssignment(free[:ranks])
    if urls:
        placement = Placement("attached", trainer, urls=urls)
    elif hardware.gpus:
        placement = _on_gpus(config, trainer, reserved, spare=free[ranks:])
    else:
        placement = _on_cpu(config, trainer, spare_cores=hardware.cores - ranks)
    return _with_threads(config, placement, hardware, ranks)


def check_agreement(config: Config) -> None:
    """Refuse settings that disagree on where generation runs. The first that is present decides."""
    generator = config.generator
    cluster = config.cluster
    slurm = config.slurm
    fraction = cluster.generator_fraction
    nodes = slurm.generator_nodes if slurm else cluster.generator_nodes
    total = slurm.trainer_nodes + nodes if slurm else cluster.nodes
    present = {
        "generator.urls": generator.urls,
        "slurm.generator_nodes" if slurm else "cluster.generator_nodes": nodes,
        "cluster.generator_devices": cluster.generator_devices,
        "cluster.generator_fraction": fraction,
        f'generator.placement = "{generator.placement}"': generator.placement != "auto",
    }
    first, *later = [name for name, value in present.items() if value] or [""]
    agreeing = [] if generator.urls else ['generator.placement = "separate"']
    if fraction and total and nodes == share_of(fraction, total):
        agreeing.append("cluster.generator_fraction")
    for name in later:
        if name not in agreeing:
            raise InputError(f"{name} contradicts {first}, which decides where generation runs. Remove one of them.")


def reserved_gpus(config: Config, gpus: tuple[str, ...]) -> tuple[str, ...]:
    """List the GPUs that the config keeps for the generator.

    A single GPU is shared, unless the config says `separate`.
    """
    chosen = config.cluster.generator_devices
    fraction = config.cluster.generator_fraction
    generator = config.generator
    if chosen:
        if max(chosen) >= len(gpus):
            visible = ", ".join(f"{index} is GPU {gpu}" for index, gpu in enumerate(gpus)) or "no GPU is visible"
            raise InputError(
                f"cluster.generator_devices: there is no device {max(chosen)}. They are counted from 0 within "
                f"CUDA_VISIBLE_DEVICES: {visible}."
            )
        if len(set(chosen)) < len(chosen):
            raise InputError(f"cluster.generator_devices: {chosen} repeats a device. Name each one once.")
        if len(chosen) == len(gpus):
            raise InputError(
                "cluster.generator_devices: it leaves no GPU for the trainer. Name fewer, or remove it to share them."
            )
        return tuple(gpus[index] for index in chosen)
    if generator.placement == "separate" and len(gpus) == 1:
        raise InputError('generator.placement: "separate" needs a second GPU. Set it to "auto" to share the only one.')
    if fraction and len(gpus) > 1:
        return gpus[-share_of(fraction, len(gpus)) :]
    if generator.placement == "separate" or (generator.placement == "auto" and generator.parallel.replicas > 1):
        needed = generator.parallel.replicas * generator.parallel.tensor
        if gpus and needed >= len(gpus):
            raise InputError(
                f"generator.parallel: its servers need {count(needed, 'GPU')} of the {len(gpus)} here, which leaves "
                f"none for the trainer. Lower replicas x tensor to {max(1, len(gpus) - 1)}."
            )
        return gpus[-needed:]
    return ()


def assign_servers(config: Config, gpus: tuple[str, ...], replicas: int) -> tuple[DeviceAssignment, ...]:
    """Divide these GPUs among the servers. With `replicas` at 1, there are as many servers as the GPUs hold."""
    layouts.check_generator(config, len(gpus))
    tensor = config.generator.parallel.tensor
    if not gpus:
        return (DeviceAssignment(),) * replicas
    room = len(gpus) // tensor
    if replicas > room:
        raise InputError(
            f"generator.parallel.replicas: {replicas} servers on one machine need {replicas * tensor} GPUs, and the "
            f"generator has {len(gpus)}. Set it to 1, which fills them with {count(room, 'server')}."
        )
    return tuple(
        DeviceAssignment(gpus[index * tensor :][:tensor]) for index in range(room if replicas == 1 else replicas)
    )


def threads_each(cores: int, processes: int) -> int:
    """Divide cores among processes, within the limit of OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores // processes, int(limit) if limit.isdecimal() else cores))


def _on_gpus(config: Config, trainer: DeviceAssignment, reserved: tuple[str, ...], spare: tuple[str, ...]) -> Placement:
    generator = config.generator
    layout = config.generator.parallel
    if not reserved and generator.placement == "auto" and len(spare) >= layout.tensor:
        reserved = spare[: max(layout.tensor, len(trainer.devices))]  # not a whole machine for one trainer
    if reserved:
        return Placement("separate", trainer, assign_servers(config, reserved, layout.replicas))
    return _shared(config, trainer)


def _on_cpu(config: Config, trainer: DeviceAssignment, spare_cores: int) -> Placement:
    generator = config.generator
    overlaps = config.rollout.max_lag > 0 and spare_cores > 0
    needs_servers = not generator.spec.native or generator.parallel.replicas > 1
    wanted = needs_servers or overlaps or config.cluster.generator_fraction is not None
    if generator.placement == "separate" or (generator.placement == "auto" and wanted):
        return Placement("separate", trainer, assign_servers(config, (), generator.parallel.replicas))
    return _shared(config, trainer)


def _shared(config: Config, trainer: DeviceAssignment) -> Placement:
    """vLLM and SGLang take turns with the trainer on its devices. The built-in engine runs inside its processes."""
    layout = config.generator.parallel
    if not config.generator.spec.native:
        return Placement("shared", trainer, assign_servers(config, trainer.devices, layout.replicas))
    processes = config.trainer.parallel.processes
    if layout.replicas > 1 and layout.replicas * layout.tensor != processes:
        raise InputError(
            'generator.parallel.replicas: with placement = "shared" the built-in engine runs inside the trainer, and '
            'has no servers. Remove it, or set generator.placement = "separate".'
        )
    if processes % layout.tensor:
        degrees = layouts.tensor_limits(config.model).degrees(layout.tensor)
        best = max(degree for degree in degrees if processes % degree == 0)
        raise InputError(
            f"generator.parallel.tensor: a shared generator runs in the trainer's {count(processes, 'process')}, which "
            f"{layout.tensor} does not divide. The nearest valid layout is tensor = {best}; or set "
            'generator.placement = "separate".'
        )
    layouts.check_generator(config)
    return Placement("shared", trainer)


def _with_threads(config: Config, placement: Placement, hardware: Hardware, ranks: int) -> Placement:
    serving = len(placement.servers) * config.generator.parallel.tensor
    cores = hardware.cores
    if ranks + serving == 1:
        return replace(placement, trainer=replace(placement.trainer, threads=config.run.threads))
    fraction = config.cluster.generator_fraction or serving / (ranks + serving)
    threads = config.run.threads or threads_each(cores - share_of(fraction, cores) if serving else cores, ranks)
    servers = tuple(
        replace(assignment, threads=threads_each(cores - threads * ranks, serving)) for assignment in placement.servers
    )
    return replace(placement, trainer=replace(placement.trainer, threads=threads), servers=servers)


def share_of(fraction: float, total: int) -> int:
    """Take a fraction of some devices, rounded down, but so that each side gets at least one."""
    return max(1, min(int(round(fraction * total, 6)), total - 1))
