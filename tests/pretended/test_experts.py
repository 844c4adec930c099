"""What a mixture of experts costs on the pretended GPU."""

import pytest

from tandem.model import selfcheck
from tests.launch.shapes import plan_of
from tests.pretended import run
from tests.pretended.device import GIB

pytestmark = pytest.mark.slow

LAYERS = 2
BATCH = {"rollout": {"prompts_per_step": 16, "group_size": 8, "max_new_tokens": 3}, "run.steps": 1}
EXPERT_BYTES = {"granite-1b-a400m": 2 * 32 * 3 * 1024 * 512, "qwen3-30b-a3b": 2 * 128 * 3 * 2048 * 768}  # in a layer


def train(file):
    """Without the float32 trial, in which stock attention builds masks from values that only a real GPU has."""
    selfcheck.check_against_transformers = lambda _: None
    return run.train(file, run.Gpu())


@pytest.mark.parametrize(
    ("model", "settings", "copies"),
    [
        ("granite-1b-a400m", {}, 0.25),
        ("granite-1b-a400m", {"model.kernels": "stock"}, 1),  # its norms and rotations are not fused
        ("qwen3-30b-a3b", {"lora.rank": 16}, 0.25),
    ],
    ids=["exact", "stock", "lora"],
)
def test_a_captured_step_neither_waits_nor_copies_experts(tmp_path, model, settings, copies):
    """Its budget outside the products is in copies of the experts. A copy for each route would be 8 to 32 of those."""
    sizes = {"prompt_tokens": 20, "num_hidden_layers": LAYERS, "vocab_size": 1024}
    report = run.in_a_fork(train, run.write_config(tmp_path, model, BATCH | settings, **sizes))
    assert report.config.model.kernels == settings.get("model.kernels", "exact")
    (step,) = report.sections["graph"]
    assert not step.waits
    assert step.traffic.total() < copies * 2 * LAYERS * EXPERT_BYTES[model]  # a copy reads and writes
    assert step.peak - step.before < EXPERT_BYTES[model] / 2


@pytest.mark.parametrize(("model", "settings"), [("granite-1b-a400m", {}), ("qwen3-30b-a3b", {"lora.rank": 16})])
def test_the_plan_is_near_the_counted_peak(tmp_path, capsys, model, settings):
    rollout = {"prompts_per_step": 1, "group_size": 8, "max_new_tokens": 1024}
    settings = settings | {"rollout": rollout, "cluster.gpus_per_node": 1, "cluster.memory_gb": 80}
    file = run.write_config(tmp_path, model, settings, num_hidden_layers=4)
    plan, report = plan_of(capsys, file, {}), run.in_a_fork(run.train, file, run.Gpu())
    assert plan["roles"][0]["memory_gb"]["peak"] == pytest.approx(report.peak() / GIB, rel=0.15)
