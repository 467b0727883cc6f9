import itertools
from types import SimpleNamespace

import pytest

from runtime.common.errors import UserError
from tests.train.support import TINY_OVERRIDES, create_trainer, load_first_batch, load_tiny_recipe
from train.checkpoint import load_checkpoint
from train.engine import time_limit
from train.fit import fit_model


@pytest.fixture(autouse=True)
def advance_clock_15_s_per_step(monkeypatch):
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=itertools.count(0, 15).__next__))


def test_run_saves_model_when_time_limit_elapses(dot_dataset, tmp_path):
    model = fit_model("edge", dot_dataset, tmp_path, [*TINY_OVERRIDES, "steps=1000", "minutes=1"])
    assert load_checkpoint(model).config["step"] == 5


def test_schedule_follows_elapsed_time_and_restores_it_on_resume(dot_dataset):
    recipe = load_tiny_recipe("edge", "minutes=1")
    batch = load_first_batch(dot_dataset, recipe)
    limited, unlimited, resumed = (
        create_trainer(recipe),
        create_trainer(load_tiny_recipe("edge")),
        create_trainer(recipe),
    )
    for trainer in (limited, unlimited):
        for _ in range(4):
            trainer.train_step(batch)
    assert limited.scheduler.get_last_lr()[0] < 0.5 * unlimited.scheduler.get_last_lr()[0]
    resumed.load_state_dict(limited.state_dict())
    assert resumed.time_limit.elapsed_s == 45


def test_minutes_is_rejected_with_one_cycle_schedule():
    with pytest.raises(UserError, match="minutes needs optimiser"):
        load_tiny_recipe("paper", "minutes=1")
