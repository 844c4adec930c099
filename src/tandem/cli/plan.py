"""Show who runs where, the batch, the memory of each device, the disk and any Slurm script. Loads no weights."""

import json
import shutil
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from tandem.config.schema import Config
from tandem.launch.cluster.placement import node_counts
from tandem.launch.devices import check_agreement
from tandem.launch.hardware import GIB, Hardware, this_machine
from tandem.launch.layouts import count, describe
from tandem.launch.slurm.script import batch_script
from tandem.servers.checks import check_settings
from tandem.system.heavy_imports import heavy_imports
from tandem.system.terminal import console, labelled, printable

if TYPE_CHECKING:
    from tandem.plan.arrangement import Plan, Role

PARTS = {
    "start_up": "start-up check, with its weights",
    "gradients": "update: gradients",
    "activations": "update: activations",
    "buffers": "update: buffers",
    "generator": "generation: model",
    "kv_cache": "generation: KV cache",
    "host": "offloaded to the host",
    "peak": "peak, in the fullest phase",
}
DISK_PARTS = {"weight_sync": "weights for the servers"}
ALWAYS_SHOWN = ("weights", "gradients", "optimizer", "activations", "kv_cache")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `tandem plan`."""
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object, with memory in GiB")


def run(config: Config, arguments: Namespace) -> None:
    """Work out the plan, and print it as text or as JSON."""
    check_agreement(config)
    check_settings(config)
    with heavy_imports():  # only now, so that mistakes are reported before PyTorch loads
        from tandem.plan.advice import advise
        from tandem.plan.arrangement import arrange, planned_node
    from tandem.model.gpu_support import as_run_here
    from tandem.plan.disk import estimate_disk
    from tandem.plan.shape import read_shape

    here = this_machine()
    shape = read_shape(config)
    rollout = config.rollout
    node = planned_node(config, here)
    planned = as_run_here(config) if node == here else config
    plan = arrange(planned, node, shape)
    disk = estimate_disk(config, shape, has_servers=plan.servers > 0, shared=plan.generation == "shared")
    facts = {
        "model": {"name": config.model.name, "parameters": shape.parameters},
        "hardware": {"nodes": plan.nodes, "gpus": plan.node.gpus, "memory_gb": _gib(plan.node.memory)},
        "batch": {
            "prompts_per_step": rollout.prompts_per_step,
            "samples_per_step": rollout.prompts_per_step * rollout.group_size,
            "prompt_tokens": shape.prompt_tokens,
            "max_new_tokens": rollout.max_new_tokens,
            "micro_batch_tokens": plan.micro_batch_tokens,
        },
        "layout": {**plan.config.trainer.parallel.model_dump(), "processes": plan.config.trainer.parallel.processes},
        "generation": {"placement": plan.generation, "engine": config.generator.engine, "servers": plan.servers},
        "decoding": plan.decoding and asdict(plan.decoding),
        "roles": [_role_facts(role) for role in plan.roles],
        "peak_gb": _gib(plan.needed),
        "fits": plan.fits,
        "suggestion": advise(planned, plan, shape),
        "disk_gb": {name: _gib(size) for name, size in {**asdict(disk), "total": disk.total}.items()},
        "notes": _notes(config, plan, here) + _disk_notes(config, disk.total),
        "script": batch_script(config) if config.slurm else None,
    }
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        _show(plan, facts, shape.prompt_basis)


def _role_facts(role: "Role") -> dict[str, Any]:
    memory = {name: _gib(size) for name, size in {**asdict(role.memory), "peak": role.memory.peak}.items()}
    where = {
        "nodes": list(role.nodes),
        "processes_per_node": role.processes,
        "gpus": role.gpus,
        "threads": role.threads,
    }
    return {"name": role.name, **where, "memory_gb": memory}


def _notes(config: Config, plan: "Plan", here: Hardware) -> list[str]:
    notes = []
    training, generating = node_counts(plan.config)
    if plan.nodes > 1 and not (config.slurm or config.cluster.head):
        notes.append(
            f"To run on several nodes, add [slurm] with trainer_nodes = {training} and generator_nodes = {generating}; "
            f"or run `tandem train` on each, with cluster.nodes = {training + generating}, cluster.generator_nodes = "
            f"{generating}, cluster.head and cluster.node_rank."
        )
    elif config.slurm and config.cluster.gpus_per_node is None:
        notes.append(
            "The job asks for no GPUs, and uses any that its nodes have. Set cluster.gpus_per_node to plan for them."
        )
    elif plan.nodes == 1 and not config.slurm and plan.node.gpus != here.gpus:
        notes.append(f"This machine has {count(len(here.gpus), 'GPU')}, and `tandem train` uses what it finds.")
    if plan.idle_gpus:
        idle = count(plan.idle_gpus, "GPU")
        notes.append(f"{idle} would be idle. Raise trainer.parallel.replicas or shard to use more.")
    if plan.fits and plan.is_tight:
        notes.append("That leaves less than a tenth of the memory free, and it is only an estimate.")
    if plan.fits and plan.decoding and plan.decoding.is_cramped:
        notes.append(
            f"Only {plan.decoding.at_once} of {plan.decoding.samples} samples decode at once at full length, so long "
            "answers will be slow. See generator.cache_gb, generator.max_batch_size and rollout.max_new_tokens."
        )
    if offloaded := plan.roles[0].processes * plan.roles[0].memory.host:
        notes.append(f"Each trainer machine also needs {offloaded / GIB:.0f} GiB of host memory, which is not checked.")
    if config.generator.spec.reserves_memory and plan.node.gpus and plan.servers:
        notes.append(f"{config.generator.engine} sizes its own KV cache, and takes more than the batch needs.")
    return notes


def _disk_notes(config: Config, needed: float) -> list[str]:
    folder = Path(config.run.dir or ".").absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed <= free:
        return []
    return [f"The disk of run.dir has only {free / GIB:.1f} GiB free. Move it, or lower run.keep_checkpoints."]


def _show(plan: "Plan", facts: dict[str, Any], prompt_basis: str) -> None:
    out = console()
    batch = facts["batch"]
    node = plan.node
    memory = facts["hardware"]["memory_gb"]
    kind = f"{count(len(node.gpus), 'GPU')}" if node.gpus else "no GPU"
    size = "" if memory is None else f" {'of' if node.gpus else 'and'} {memory:.1f} GiB"
    lines = {
        "Model": f"{facts['model']['name']}, {facts['model']['parameters']:,} parameters",
        "Hardware": f"{count(plan.nodes, 'machine')} with {kind}{size}",
        "Step": f"{count(batch['prompts_per_step'], 'prompt')}, {batch['samples_per_step']} samples",
        "Sample": f"{batch['prompt_tokens']} prompt tokens ({prompt_basis}), and up to {batch['max_new_tokens']} new",
        "Trainer": f"{describe(plan.config.trainer.parallel)}, {_where(plan, plan.roles[0])}",
        "Generator": f"{plan.config.generator.engine}, {_generator(plan)}",
        "Update": f"micro-batches of up to {plan.micro_batch_tokens:,} tokens",
    }
    if decoding := plan.decoding:
        lines["Decoding"] = f"{decoding.at_once} of each engine's {decoding.samples} samples at once, at full length"
    lines["Disk"] = _disk(facts["disk_gb"])
    for label, text in lines.items():
        out.print(labelled(f"{label:<11}", printable(text)))
    out.print("", _memory_table(facts), "", sep="")
    out.print(_verdict(plan, facts))
    for note in facts["notes"]:
        out.print(note)
    if facts["script"]:
        out.print(labelled("\nSlurm script\n", printable(facts["script"].rstrip())))


def _generator(plan: "Plan") -> str:
    generator = plan.config.generator
    if plan.generation == "attached":
        return f"attached to {count(len(generator.urls), 'running server')}"
    tensor = f" with tensor = {generator.parallel.tensor}" if generator.parallel.tensor > 1 else ""
    servers = count(plan.servers, "server") if plan.servers else "in the trainer's own process"
    where = _where(plan, plan.roles[1]) if len(plan.roles) > 1 else "on the same devices"
    return f"{plan.generation}: {servers}{tensor}, {where}"


def _where(plan: "Plan", role: "Role") -> str:
    first = role.nodes[0]
    last = role.nodes[-1]
    nodes = "" if plan.nodes == 1 else f" of node {first}" if first == last else f" of each of nodes {first} to {last}"
    if not role.gpus:
        return f"on the CPU{nodes}" + (f", {count(role.threads, 'thread')} for each process" if role.threads else "")
    indices = tuple(str(plan.node.gpus.index(gpu)) for gpu in role.gpus)
    mapping = "" if indices == role.gpus else f" (visible as {', '.join(indices)})"
    return f"on GPU{'s' * (len(role.gpus) > 1)} {', '.join(role.gpus)}{mapping}{nodes}"


def _disk(sizes: dict[str, float]) -> str:
    parts = (f"{DISK_PARTS.get(name, name)} {size:.1f}" for name, size in sizes.items() if size and name != "total")
    return f"up to {sizes['total']:.1f} GiB: {', '.join(parts)}"


def _memory_table(facts: dict[str, Any]) -> Table:
    roles = facts["roles"]
    table = Table("GiB for each process", box=None, pad_edge=False)
    for role in roles:
        table.add_column(role["name"], justify="right")
    for part in roles[0]["memory_gb"]:
        sizes = [role["memory_gb"][part] for role in roles]
        if any(sizes) or part in ALWAYS_SHOWN:
            table.add_row(PARTS.get(part, part), *(f"{size:.2f}" for size in sizes))
    if facts["peak_gb"] not in [role["memory_gb"]["peak"] for role in roles]:
        table.add_row("peak of a machine's processes together", f"{facts['peak_gb']:.2f}")
    return table


def _verdict(plan: "Plan", facts: dict[str, Any]) -> str:
    needs = f"The fullest {'GPU' if plan.node.gpus else 'machine'} needs about {facts['peak_gb']:.2f} GiB"
    if facts["fits"] is None:
        return f"{needs}. Set cluster.memory_gb to see whether that fits."
    needs += f" of {facts['hardware']['memory_gb']:.1f}"
    changes = (facts["suggestion"] or {}).items()
    flags = " ".join(f"--{key} {_as_flag(value)}" for key, value in changes)
    if facts["fits"]:
        return f"{needs}, so the run fits." + (f" This would suit the hardware better:\n  {flags}" if flags else "")
    if plan.share_needed:
        engine = plan.config.generator.engine
        needs += f", and {engine} needs {plan.share_needed:.0%} of a GPU, which is more than generator.memory_fraction"
    if not flags:
        return f"{needs}, so the run does not fit, in any layout. It takes more memory, or a smaller model."
    return f"{needs}, so the run does not fit. This would:\n  {flags}"


def _as_flag(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def _gib(size: float | None) -> float | None:
    return None if size is None else round(size / GIB, 4)
