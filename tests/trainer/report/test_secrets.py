"""A report is sent on to others, with the whole config."""

import pytest

from conf.saved import saved_config
from conf.schema import Config


@pytest.mark.parametrize(
    ("name", "typed", "shown"),
    [
        ("url", "s3://me:hu/sh@bucket/a.json", "s3://<hidden>@bucket/a.json"),
        ("url", "https://me:h@ush@judge.invalid/v1", "https://<hidden>@judge.invalid/v1"),
        ("url", "me:hush@judge.invalid:8080", "<hidden>@judge.invalid:8080"),
        ("url", "https://judge.invalid/#token=hush", "https://judge.invalid/#token=<hidden>"),
        ("url", "https://judge.invalid/?v=2&sig=hush", "https://judge.invalid/?v=2&sig=<hidden>"),
        ("url", "https://judge.invalid:8080/a@train#100", "https://judge.invalid:8080/a@train#100"),
        ("PGPASSWORD", "hush", "<hidden>"),
        ("accessToken", "hush", "<hidden>"),
        ("wandb_key", "hush", "<hidden>"),
        ("label_key", "answer", "answer"),
        ("proxy", "me:hush@gateway", "<hidden>@gateway"),
        ("database", "me:hush@store.invalid/rows", "<hidden>@store.invalid/rows"),
        ("database", "me:hush@store:5432", "<hidden>@store:5432"),
        ("metric", "acc:pass@1", "acc:pass@1"),
    ],
)
def test_the_page_shows_no_credential(write_run, page_of, name, typed, shown):
    config = Config()
    config.reward.kwargs = {"judge": {name: typed}}
    folder = write_run(config={"reward": saved_config(config)["reward"]})
    assert f"reward.kwargs.judge.{name} {shown} " in page_of(folder).text


@pytest.mark.parametrize("typed", ["lr:1e-6@a100", "v2:bf16@node1.lab", "12:30@h100:8", "a&key=b", "Ask:me@school.org"])
def test_a_name_that_looks_like_a_login_is_saved_as_typed(typed):
    config = Config()
    config.trainer.experiment_name = config.trainer.wandb.group = config.data.system_prompt = typed
    config.trainer.wandb.host = "me:hush@gateway"
    config.ray_kwargs.ray_init.runtime_env = {"env_vars": {"STORE": "me:hush@store"}}
    saved = saved_config(config)
    assert saved["trainer"]["experiment_name"] == saved["trainer"]["wandb"]["group"] == typed
    assert saved["data"]["system_prompt"] == typed and "hush" not in str(saved)
