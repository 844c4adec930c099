"""What a mixture of experts costs on the pretended GPU."""

import pytest

from tests.pretended import run

pytestmark = pytest.mark.slow

LAYERS = 2
BATCH = {"rollout": {"prompts_per_step": 16, "group_size": 8, "max_new_tokens": 3}, "run.steps": 1}
EXPERT_BYTES = {"granite-1b-a400m": 2 * 32 * 3 * 1024 * 512, "qwen3-30b-a3b": 2 * 128 * 3 * 2048 * 768}  # in a layer


@pytest.mark.parametrize(
    ("model", "settings"),
    [("granite-1b-a400m", {}), ("granite-1b-a400m", {"model.kernels": "stock"}), ("qwen3-30b-a3b", {"lora.rank": 16})],
    ids=["exact", "stock", "lora"],
)
def test_a_captured_step_neither_waits_nor_copies_experts(model, settings):
    """A small vocabulary, so that the bytes are those of the layers. One copy would read and write all the experts."""
    report = run.count(model, BATCH | settings, prompt_tokens=20, num_hidden_layers=LAYERS, vocab_size=1024)
    assert report.config.model.kernels == settings.get("model.kernels", "exact")
    (step,) = report.sections["graph"]
    print(model, settings, step.launches.total(), step.traffic.total() / 1e6, step.traffic.most_common(5), (step.peak - step.before) / 1e6, report.sections["micro-batch"][-1].waits, report.peak("start-up") / 2**30)
    assert not step.waits
    assert step.traffic.total() < LAYERS * EXPERT_BYTES[model] / 2
    assert step.peak - step.before < EXPERT_BYTES[model] / 2
