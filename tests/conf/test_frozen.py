import copy
from dataclasses import FrozenInstanceError, asdict

import pytest

from conf.frozen import with_values
from conf.setting import walk
from trainer.cli.compose import compose_runs


@pytest.fixture(scope="module")
def config():
    return compose_runs(["recipe=smoke", "device=cpu", "actor_rollout_ref.actor.freeze_vision_tower=true"])[0]


def test_no_key_of_a_composed_config_can_be_set(config):
    for frozen in (config, with_values(config, {"actor_rollout_ref.rollout.n": 2})):
        for _, section, member in walk(frozen):
            with pytest.raises(FrozenInstanceError, match=member.name):
                setattr(section, member.name, None)


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_users_loss_can_change_its_own_copy(config, make_copy):
    actor = make_copy(config.actor_rollout_ref.actor)
    actor.clip_ratio = 0.3
    assert (actor.clip_ratio, config.actor_rollout_ref.actor.clip_ratio) == (0.3, 0.2)


def test_a_changed_copy_differs_in_that_key_alone(config):
    expected = asdict(config)
    changed = with_values(config, {"actor_rollout_ref.rollout.n": 7})
    assert asdict(config) == expected
    expected["actor_rollout_ref"]["rollout"]["n"] = 7
    assert asdict(changed) == expected
