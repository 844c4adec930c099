import re
from pathlib import Path

import pytest

from tandem import InputError, load_config
from tandem.algorithm.custom_loss import loss_for
from tandem.config.schema import AlgorithmConfig
from tests.support import steps, train, weights, write_project

DOCS = Path(__file__).parents[2] / "docs" / "algorithm.md"


def test_the_documented_loss_trains_as_cispo_does_and_is_part_of_the_runs_identity(tmp_path):
    project = write_project(tmp_path)
    code = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    (tmp_path / "losses.py").write_text(code)
    own = project.with_name("own.toml")
    own.write_text(project.read_text() + 'algorithm.loss = "losses.py:truncated"\n')
    settings = {"algorithm__iterations": 2, "algorithm__beta": 0.1, "algorithm__epsilon": 0.25, "run__steps": 2}
    result = train(own, **settings)
    built_in = train(project, "cispo", algorithm__loss="cispo", algorithm__epsilon_high=1.25, **settings)
    assert weights(result) == weights(built_in) and steps(built_in)[0]["cispo_clip_ratio"] > 0
    assert 0.5 < steps(result)[0]["loss/weight"] < 1 and steps(result)[1]["logprob_gap/max"] == 0.0

    (tmp_path / "losses.py").write_text(code.replace("1 +", "2 +"))
    with pytest.raises(InputError, match=r"algorithm\.loss.*changed"):
        train(own, **settings)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("lambda ratio, inputs, config: (ratio * inputs.advantages).mean()", r"returned a tensor of shape \[\]"),
        ("lambda ratio, inputs, config: (ratio, {'level': 3.0})", "returned float"),
        ("lambda ratio, inputs, config: ratio * (inputs.advantages - inputs.advantages.mean())", "other samples"),
        ("lambda ratio, inputs, config: ratio / ratio.shape[1]", "on padding"),
        ("lambda ratio, inputs, config: ratio.detach()", "has no gradient"),
        ("lambda ratio, inputs, config: inputs.rewards", r"AttributeError.*mistake\.py, line 1"),
        ("lambda inputs: inputs.logprobs", r"should take \(ratio, inputs, config\)"),
        ("1 / 0", "importing .* raised ZeroDivisionError"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, code, message):
    (tmp_path / "mistake.py").write_text(f"loss = {code}")
    with pytest.raises(InputError, match=rf"^algorithm\.loss: .*{message}"):
        loss_for(AlgorithmConfig(loss=f"{tmp_path}/mistake.py:loss"))


def test_a_misspelt_loss():
    with pytest.raises(InputError, match=r"^algorithm\.loss: .*Did you mean 'vespo'\?$"):
        load_config({"model": {"name": "any"}, "algorithm": {"loss": "vespa"}})
