import pickle
from dataclasses import FrozenInstanceError, asdict

import pytest

from conf.frozen import with_values
from conf.setting import walk
from trainer.cli.compose import compose_runs


@pytest.fixture(scope="module")
def config():
    return compose_runs(["recipe=smoke", "device=cpu", "actor_rollout_ref.actor.freeze_vision_tower=true"])[0]


def test_no_key_of_a_composed_config_can_be_set(config):
    for copy in (config, pickle.loads(pickle.dumps(config)), with_values(config, {"actor_rollout_ref.rollout.n": 2})):
        for _, section, member in walk(copy):
            with pytest.raises(FrozenInstanceError, match=member.name):
                setattr(section, member.name, None)


def test_a_changed_copy_differs_in_that_key_alone(config):
    expected = asdict(config)
    changed = with_values(config, {"actor_rollout_ref.rollout.n": 7})
    assert asdict(config) == expected
    expected["actor_rollout_ref"]["rollout"]["n"] = 7
    assert asdict(changed) == expected
