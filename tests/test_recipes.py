import json
import re
import runpy
from pathlib import Path

import pytest

import tandem
from tandem.data import Encoder, Prompts, open_rows
from tandem.rewards.scorer import Scorer
from tandem.types import Episode, Group, TrainerState
from tests.launch.shapes import PARAMETERS, plan_of, save_shape, shape_of_recipe
from tests.support import read_lines, save_tiny_model, tiny_tokenizer

RECIPES = Path(__file__).parents[1] / "recipes"
MODELS = ["qwen2.5-1.5b", "qwen3-0.6b", "llama-3.1-8b", "llama-3.1-70b", "smollm2-135m"]
MODELS += ["qwen2.5-7b-lora", "qwen2.5-7b-nf4", "qwen3.5-4b-lora"]
ARCHITECTURES = {"qwen2.5": "qwen2", "qwen3": "qwen3"}
# In the shape of GSM8K: a worked solution with calculator notes, and the result after ####.
ROWS = [
    {
        "question": "A ferry takes 240 cars on each of 5 trips. How many cars does it take?",
        "answer": "It takes 240 * 5 = <<240*5=1200>>1200 cars.\n#### 1,200",
    },
    {
        "question": "Ines has $20 and buys 3 stamps at $2 each. How much is left?",
        "answer": "The stamps cost 3 * 2 = $<<3*2=6>>6.\nShe has 20 - 6 = $<<20-6=14>>14 left.\n#### 14",
    },
]


def recipe(model):
    return RECIPES / f"gsm8k-{model}.toml"


def test_every_gsm8k_recipe_is_tested():
    assert set(RECIPES.glob("gsm8k-*.toml")) == set(map(recipe, MODELS))


@pytest.mark.parametrize("model", MODELS)
def test_recipes_name_their_hardware_and_share_one_task(model):
    config, first = tandem.load_config(recipe(model)), tandem.load_config(recipe(MODELS[0]))
    assert "\n# Hardware: " in recipe(model).read_text().partition("\n\n")[0]
    assert shape_of_recipe(recipe(model).name) in config.model.name.lower()
    assert (config.data.train, config.data.eval, config.data.subset) == ("openai/gsm8k", "openai/gsm8k", "main")
    assert [(reward.function, reward.timeout) for reward in config.rewards] == [("math_answer", 10)]
    assert config.data.prompt_template == first.data.prompt_template


@pytest.mark.parametrize("model", MODELS)
def test_plan_confirms_that_a_recipe_fits_the_hardware_that_it_names(model, tmp_path, capsys):
    shape = shape_of_recipe(recipe(model).name)
    plan = plan_of(capsys, recipe(model), {"model.name": save_shape(tmp_path, shape, dtype="bfloat16")})
    hardware, named = plan["hardware"], re.search("# Hardware: (.*)", recipe(model).read_text())[1]
    assert plan["model"]["parameters"] == PARAMETERS[shape]
    assert plan["fits"]
    assert f"{hardware['memory_gb']:.0f} GB" in named
    assert {0: "CPU cores", 1: "one GPU"}.get(len(hardware["gpus"]), f"{len(hardware['gpus'])} GPUs") in named
    assert hardware["nodes"] == 1 or f"{hardware['nodes']} Slurm nodes" in named
    assert not [note for note in plan["notes"] if "idle" in note or "at once" in note]


def test_the_quickstart_fits_the_memory_that_it_names(tmp_path, capsys):
    named = re.search(r"# Hardware: .* (\d+) GB", (RECIPES / "quickstart.toml").read_text())[1]
    overrides = {"model.name": save_shape(tmp_path, "smollm2-135m"), "cluster.memory_gb": named}
    assert plan_of(capsys, RECIPES / "quickstart.toml", overrides)["fits"]


def test_the_quickstarts_data_is_what_its_script_makes_and_holds_out_its_sums():
    folder = RECIPES / "quickstart"
    splits = runpy.run_path(str(folder / "make_data.py"))["splits"]()
    for name, rows in splits.items():
        assert read_lines(folder / f"{name}.jsonl") == rows
    train_pairs, test_pairs = (
        {frozenset(re.findall(r"\d+", row["prompt"])) for row in rows} for rows in splits.values()
    )
    assert not train_pairs & test_pairs
    correct = runpy.run_path(str(folder / "reward.py"))["correct"]
    assert correct(["12 + 30 = 42.", "42 or 43", "142", ""], answer=["42"] * 4) == [1, 0, 0, 0]


def test_the_reward_reads_the_answer_that_the_prompt_asks_for():
    config = tandem.load_config(recipe(MODELS[0]))
    encoder = Encoder(tiny_tokenizer(), config.data)
    prompt = Prompts(open_rows(ROWS, config.data, "train"), encoder, config.data, None)[0]
    assert prompt.content.startswith(ROWS[0]["question"])
    assert r"\boxed{}" in prompt.content
    samples = [Episode(prompt, [], text=rf"240 times 5 is \boxed{{{result}}}.") for result in (1200, 240)]
    with Scorer(config.rewards) as scorer:
        scorer.score([Group(prompt, samples)], TrainerState())
    assert [sample.reward for sample in samples] == [1, 0]


@pytest.mark.parametrize("model", MODELS)
def test_a_step_on_a_tiny_model(model, tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    folder = save_tiny_model(tmp_path / "tiny", ARCHITECTURES.get(model.partition("-")[0], "llama"))
    overrides = {
        "model.name": folder,
        "data.train": tmp_path / "train.jsonl",
        "data.eval": tmp_path / "test.jsonl",
        "data.subset": None,
        "rollout.prompts_per_step": 2,
        "rollout.max_new_tokens": 4,
        "trainer.parallel": {},
        "generator": {"placement": "shared"},
        "cluster": {},
        "slurm": None,
        "run.steps": 1,
        "run.dir": tmp_path / "run",
    }
    config = tandem.load_config(recipe(model), overrides)
    result = tandem.train(config)
    _, step, after = result.metrics
    assert step["rewards/math_answer/mean"] is not None
    assert after["eval/rewards/math_answer/mean"] is not None
    assert (result.run_dir / "adapter").is_dir() == (config.lora is not None)
