"""Whole runs of models with recurrent layers, sinks or shared keys, with each of the features that touch the model."""

import pytest

from tandem.errors import InputError
from tests.model.hybrids import HYBRIDS
from tests.support import slow, steps, train, weights, write_project

SHORT = {"run__steps": 2, "algorithm__beta": 0.1, "model__kernels": "exact"}


def project_of(folder, name):
    model_type, options = HYBRIDS[name]
    wide = {"hidden_size": 64, "num_attention_heads": 4} if name == "qwen3.5" else {}  # as NF4 needs
    project = write_project(folder, model_type, **options | wide)
    # A random model may never write an "a", and then the usual reward gives no gradient.
    reward = "def varied(completions, **_):\n    return [sum(map(ord, text)) % 5 for text in completions]\n"
    project.with_name("rewards.py").write_text(reward)
    project.write_text(project.read_text().replace("count_of_a", "varied"))
    return project


def assert_no_gap(result):
    assert [(line["logprob_gap/max"], line["grad_norm"] > 0) for line in steps(result)] == [(0.0, True)] * 2


@pytest.mark.parametrize("name", ["qwen3.5", *(slow(name) for name in HYBRIDS if name != "qwen3.5")])
def test_the_weights_do_not_depend_on_threads_the_cache_or_a_resume(tmp_path, name):
    project = project_of(tmp_path, name)
    straight = train(project, **SHORT, run__threads=1)
    assert_no_gap(straight)
    cramped = {"run__threads": 3, "generator__cache_gb": 1e-4, "trainer__activation_checkpointing": True}
    train(project, "resumed", **SHORT | cramped | {"run__steps": 1})
    assert weights(train(project, "resumed", **SHORT | cramped)) == weights(straight)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "shared keys"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapters_have_no_gap(tmp_path, name, quantize):
    assert_no_gap(train(project_of(tmp_path, name), **SHORT, lora__rank=2, model__quantize=quantize))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"trainer__parallel__replicas": 2},
        {"trainer__parallel__shard": 2},
        {"generator__placement": "separate", "rollout__max_lag": 1},
    ],
    ids=["replicas", "shard", "server with lag"],
)
def test_several_processes_have_no_gap(tmp_path, settings):
    first, second = steps(train(project_of(tmp_path, "qwen3.5"), **SHORT, **settings))
    assert first["logprob_gap/max"] == 0 and not second["logprob_gap/max"] and second["grad_norm"] > 0


@pytest.mark.slow
def test_recurrent_layers_cannot_be_divided_by_tokens_and_no_weight_is_read_to_find_that_out(tmp_path, monkeypatch):
    monkeypatch.setattr("tandem.model.build.weights_of", None)
    with pytest.raises(InputError, match=r"trainer\.parallel\.sequence: .* has recurrent layers"):
        train(project_of(tmp_path, "lfm2"), trainer__parallel__sequence=2)
