"""Properties of the formulas. tests/trl compares their values with TRL's."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.algorithm.advantages import advantages, advantages_by_reward
from tandem.algorithm.losses import LOSSES, LossInputs, UpdateSize, mismatch_weights, policy_loss
from tandem.config.schema import LOSS_NAMES, AlgorithmConfig

rewards = st.lists(st.lists(st.floats(-100, 100) | st.just(math.nan), min_size=4, max_size=4), min_size=1, max_size=4)


@given(rewards, st.sampled_from(["group", "batch", "none"]))
def test_advantages_leave_out_samples_without_a_reward(rows, scale):
    actual = advantages(torch.tensor(rows, dtype=torch.float64), scale).tolist()
    everything = [value for row in rows for value in row if not math.isnan(value)]
    for row, values in zip(rows, actual, strict=True):
        known = [value for value in row if not math.isnan(value)]
        for reward, advantage in zip(row, values, strict=True):
            if math.isnan(reward) or len(set(known)) < 2:
                assert advantage == 0
            else:
                divisor = 1 if scale == "none" else statistics.stdev(known if scale == "group" else everything) + 1e-4
                assert advantage == pytest.approx((reward - statistics.fmean(known)) / divisor, abs=1e-8)


def test_equal_rewards_whose_mean_rounds_still_give_exactly_zero():
    assert not advantages(torch.full((1, 3), 0.1, dtype=torch.float64), "group").any()


def test_normalizing_each_reward_leaves_a_group_of_equal_rewards_at_exactly_zero():
    values = torch.tensor([[[0.1] * 3, [0.3, 0.7, 0.2]], [[5.0] * 3, [1, math.nan, 9]]], dtype=torch.float64)
    equal, other = advantages_by_reward(values, [1.0, 0.3])
    assert not equal.any() and other.all()


def test_the_config_accepts_the_losses_of_the_table():
    assert tuple(LOSSES) == LOSS_NAMES


def loss_and_gradient(config, logprobs, old, reference, advantage, mask):
    logprobs = logprobs.clone().requires_grad_()
    inputs = LossInputs(logprobs, old, reference, advantage, mask, UpdateSize(6, 20, 8, 17, 6, 17))
    loss, _ = policy_loss(LOSSES[config.loss], inputs, config)
    return loss.detach(), torch.autograd.grad(loss, logprobs)[0]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("level", ["token", "sequence"])
@given(seed=st.integers(0, 2**16), cut=st.integers(1, 5))
def test_a_loss_is_the_sum_of_its_micro_batches_and_ignores_padding(loss, level, seed, cut):
    config, generator = (
        AlgorithmConfig(loss=loss, beta=0.1, importance_sampling_level=level),
        torch.Generator().manual_seed(seed),
    )
    values = -torch.rand(3, 6, 8, generator=generator, dtype=torch.float64)
    mask = torch.arange(8) < torch.randint(9, (6, 1), generator=generator)
    tensors = [*values, torch.randn(6, 1, generator=generator, dtype=torch.float64), mask]
    whole, gradient = loss_and_gradient(config, *tensors)

    values[:, ~mask] = torch.tensor([[1e3], [-1e3], [5e3]], dtype=torch.float64)
    parts = [loss_and_gradient(config, *(tensor[rows] for tensor in tensors)) for rows in (slice(cut), slice(cut, 6))]
    assert torch.allclose(parts[0][0] + parts[1][0], whole)
    assert torch.allclose(torch.cat([parts[0][1], parts[1][1]]), gradient)
    assert not gradient[~mask].any()


@pytest.mark.parametrize("loss", LOSSES)
def test_huge_log_ratios_give_a_gradient_that_float32_can_hold(loss):
    logprobs = torch.tensor([[-100.0, -0.1, -100.0, -0.1]], dtype=torch.float64)
    old, reference, mask = logprobs.flip(1), logprobs.sort().values, torch.ones(1, 4, dtype=torch.bool)
    _, gradient = loss_and_gradient(
        AlgorithmConfig(loss=loss, beta=0.1), logprobs, old, reference, -torch.ones(1, 1), mask
    )
    assert gradient.float().isfinite().all()


def test_on_policy_the_loss_is_zero_but_its_gradient_is_not():
    logprobs, mask = -torch.ones(2, 3), torch.ones(2, 3, dtype=torch.bool)
    loss, gradient = loss_and_gradient(AlgorithmConfig(), logprobs, logprobs, None, torch.tensor([[1.0], [-1.0]]), mask)
    assert loss == 0
    assert torch.allclose(gradient, torch.tensor([[-1 / 20], [1 / 20]]))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [[3, 0.5, 1], [2, 1, 1]]),
        ("token_mask", [[0, 0.5, 1], [2, 1, 1]]),
        ("sequence_truncate", [[3], [2]]),
        ("sequence_mask", [[0], [2]]),
    ],
)
def test_mismatch_weights(mode, expected):
    ratios, mask = torch.tensor([[8, 0.5, 1], [2, 1, 99]]), torch.tensor([[True, True, True], [True, True, False]])
    weights = mismatch_weights(
        ratios.log() - 9, torch.full((2, 3), -9.0), mask, AlgorithmConfig(mismatch_correction=mode)
    )
    torch.testing.assert_close(weights, torch.tensor(expected, dtype=torch.float32))


def test_mismatch_weights_scale_the_policy_term_and_not_the_kl():
    def gradient(weight, advantage):
        logprobs = torch.tensor([[-1.0, -2.0]], requires_grad=True)
        old, mask = logprobs.detach(), torch.tensor([[True, True]])
        size = UpdateSize(1, 2, 2, 2, 1, 2)
        inputs = LossInputs(
            logprobs, old, old - 1, torch.tensor([[advantage]]), mask, size, torch.tensor([[weight, 1.0]])
        )
        loss, _ = policy_loss(LOSSES["dapo"], inputs, AlgorithmConfig(beta=0.5))
        return torch.autograd.grad(loss, logprobs)[0][0, 0]

    assert gradient(2.0, 1.0) == gradient(1.0, 2.0) != gradient(1.0, 1.0)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask"])
def test_vespo_takes_the_mismatch_into_its_weight_as_trl_does(mode):
    from trl import GRPOTrainer

    generator = torch.Generator().manual_seed(0)
    logprobs, old, sampled = -0.5 * torch.rand(3, 4, 6, generator=generator, dtype=torch.float64)
    mask, advantage = torch.arange(6) < torch.tensor([[6], [2], [4], [5]]), torch.tensor([[1.0], [-1], [2], [-3]])
    config = AlgorithmConfig(loss="vespo", mismatch_correction=mode, mismatch_cap=1.1)
    weights = mismatch_weights(old, sampled, mask, config)
    inputs = LossInputs(logprobs, old, None, advantage, mask, UpdateSize(4, 17, 6, 17, 4, 17), weights)
    kept = mask & (weights > 0)
    phi = GRPOTrainer.get_gamma_weights(advantage, logprobs - old, kept, weights)
    assert ((old - sampled)[mask].exp() > 1.1).any()
    expected = (-phi * advantage * logprobs * kept).sum() / 17
    assert float(policy_loss(LOSSES["vespo"], inputs, config)[0]) == pytest.approx(float(expected), rel=1e-9)
