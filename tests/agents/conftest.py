import functools

import pytest

from tests.agents.scripts import Stage, save_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def model(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_model(folder, name)

    return model


@pytest.fixture
def stage_for(models, tmp_path, monkeypatch):
    return lambda name: Stage(tmp_path, models(name), monkeypatch)


@pytest.fixture
def stage(stage_for):
    return stage_for("qwen2_5")
