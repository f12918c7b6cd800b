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
    ],
)
def test_the_page_shows_no_credential(write_run, page_of, name, typed, shown):
    config = Config()
    config.reward.kwargs = {"judge": {name: typed}}
    folder = write_run(config={"reward": saved_config(config)["reward"]})
    assert f"reward.kwargs.judge.{name} {shown} " in page_of(folder).text
