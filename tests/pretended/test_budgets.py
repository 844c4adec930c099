"""Models at their published sizes stay within their memory, and a micro-batch within its bytes."""

from pathlib import Path

import pytest

import tandem
from tests.launch.shapes import shape_of_recipe
from tests.pretended import run
from tests.pretended.device import GIB

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[2] / "recipes"
# The tightest run whole. benchmarks/gpu_recipes.py runs the others whole too, which would take minutes here.
WHOLE = ("qwen2.5-7b-lora", "qwen2.5-7b-nf4")
IN_PART = ("qwen3-0.6b", "qwen2.5-1.5b", "llama-3.1-8b", "llama-3.1-70b")


@pytest.mark.parametrize("name", WHOLE + IN_PART)
def test_a_recipe_fits_its_gpus_and_the_plan_is_near(name, tmp_path):
    recipe = RECIPES / f"gsm8k-{name}.toml"
    config = tandem.load_config(recipe)
    prompt = config.data.max_prompt_tokens
    depth = {} if name in WHOLE else {"num_hidden_layers": 3}
    steps = {"run.steps": 1} if config.lora else {}  # the adapters' optimizer state is next to nothing
    plan, reports = run.plan_and_count(
        run.write_config(tmp_path, shape_of_recipe(recipe.name), steps, recipe, prompt, **depth)
    )
    for role, report in zip(plan["roles"], reports, strict=False):
        planned = role["memory_gb"]
        assert planned["peak"] == pytest.approx(report.peak() / GIB, rel=0.15)
        assert planned["runtime"] + planned["start_up"] == pytest.approx(report.peak("start-up") / GIB, rel=0.15)
    assert plan["fits"] and reports[0].config.model.kernels == "exact"
    if name in WHOLE:
        rollout = config.rollout
        assert (rollout.prompts_per_step, rollout.group_size, rollout.max_new_tokens) == (8, 8, 1024)
        assert reports[0].cache_tokens >= 4 * (prompt + 8 * 1024)


def test_the_plan_is_near_for_shards_that_also_generate(tmp_path):
    layout = {"cluster": {"gpus_per_node": 8, "memory_gb": 80}, "trainer.parallel.shard": 8, "algorithm.beta": 0.1}
    file = run.write_config(tmp_path, "qwen2.5-7b", layout | {"rollout.max_new_tokens": 32}, num_hidden_layers=2)
    plan, (report,) = run.plan_and_count(file)
    planned = plan["roles"][0]["memory_gb"]
    generating = sum(
        planned[part] for part in ("runtime", "weights", "optimizer", "reference", "generator", "kv_cache")
    )
    assert generating == pytest.approx(report.peak("generation") / GIB, rel=0.15)
    assert planned["peak"] == pytest.approx(report.peak() / GIB, rel=0.15)


def test_a_micro_batch_moves_little_that_does_not_depend_on_its_tokens():
    rollout = {"prompts_per_step": 1, "group_size": 3, "max_new_tokens": 619}
    report = run.count("qwen3-1.7b", {"rollout": rollout, "trainer.micro_batch_tokens": 1536, "run.steps": 1})
    fixed, for_each_token = report.micro_batch_traffic()
    assert fixed <= 10e9 and 0 < for_each_token <= 20e6
