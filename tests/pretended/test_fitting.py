"""With default settings, a run fits on the smallest GPU on which `tandem plan` says that it does."""

import bisect

import pytest

import tandem
from tandem.errors import Unsupported
from tandem.kernels import gpu as exact
from tandem.launch.hardware import Hardware
from tandem.plan.arrangement import arrange
from tandem.plan.shape import read_shape
from tests.pretended import run
from tests.pretended.device import GIB, Gpu

pytestmark = pytest.mark.slow

T4 = (7, 5)
ON_A_T4 = {"dtype": "float32", "kernels": "stock"}  # what `auto` means there


def tightest_plan(config, gpus):
    shape = read_shape(config)

    def plan(eighths):
        return arrange(config, Hardware(tuple(map(str, range(gpus))), 8, eighths * GIB // 8), shape)

    return plan(bisect.bisect(range(640), False, lo=8, key=lambda eighths: plan(eighths).fits))


def train_without_exact_kernels(file, gpu):
    def refuse(*_):
        raise Unsupported("this GPU refuses them")

    exact.linear = refuse
    return run.train(file, gpu)


@pytest.mark.parametrize(
    ("gpus", "capability", "kernels"),
    [(1, (9, 0), "exact"), (1, (9, 0), "stock"), (2, (9, 0), "stock"), (8, (9, 0), "exact"), (1, T4, "stock")],
)
def test_a_run_fits_where_the_plan_says_so_and_uses_every_gpu(tmp_path, gpus, capability, kernels):
    # Long prompts and short samples make the same micro-batches from fewer decode steps.
    settings = {"cluster.gpus_per_node": gpus, "rollout.max_new_tokens": 32}
    file = run.write_config(tmp_path, "qwen3-0.6b", settings, prompt_tokens=1500, num_hidden_layers=3)
    config = tandem.load_config(file)
    plan = tightest_plan(config.with_model(**ON_A_T4) if capability == T4 else config, gpus)
    train = train_without_exact_kernels if kernels == "stock" else run.train
    report = run.in_a_fork(train, file, Gpu(plan.node.memory / GIB, capability))
    assert (report.config.model.kernels, len(report.metrics)) == (kernels, run.STEPS)
    assert report.config.trainer.parallel == plan.config.trainer.parallel and not plan.idle_gpus
    assert report.config.trainer.parallel.processes == gpus
