"""Trains each GPU recipe at its full size on the pretended GPU that it names, and compares the peak with the plan's."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tandem
from tests.launch.shapes import shape_of_recipe
from tests.pretended import run
from tests.pretended.device import GIB

ROOT = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", type=Path, default=sorted(ROOT.glob("recipes/gsm8k-*.toml")))
    recipes = parser.parse_args().recipes
    print("| Recipe | Process | GPU, GiB | Start-up | Peak | Planned | Error | Micro-batch | Cache, tokens |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for recipe in recipes:
        config = tandem.load_config(recipe)
        if not config.cluster.gpus_per_node:
            continue
        with tempfile.TemporaryDirectory() as folder:
            model = shape_of_recipe(recipe.name)
            plan, reports = run.plan_and_count(
                run.write_config(Path(folder), model, {}, recipe, config.data.max_prompt_tokens)
            )
        for role, report in zip(plan["roles"], reports, strict=False):
            planned = role["memory_gb"]["peak"]
            sizes = config.cluster.memory_gb, report.peak("start-up") / GIB, report.peak() / GIB, planned
            tokens = report.config.trainer.micro_batch_tokens if role["name"] == "trainer" else 0, report.cache_tokens
            cells = [recipe.stem, role["name"], *(f"{size:.1f}" for size in sizes), f"{planned / sizes[2] - 1:+.0%}"]
            print(f"| {' | '.join(cells + [f'{count:,}' if count else '' for count in tokens])} |", flush=True)


if __name__ == "__main__":
    main()
