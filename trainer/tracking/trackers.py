"""The trackers that `trainer.logger` names. Each library runs in a process of its own; see `relay`."""

import importlib.util
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from conf.saved import shown_config
from conf.schema import Config
from trainer.tracking.messages import End, Entry, TrackerSetup
from trainer.tracking.relay import Relay

FINISH_TIMEOUT_S = 60.0
# These are the libraries' rules for project names, which they would apply only once the run has started.
_PROJECT_NAMES = {
    "wandb": (r"[^/\\#?%:]{1,128}", "up to 128 characters, and none of / \\ # ? % :"),
    "swanlab": (r"[0-9a-zA-Z_+.-]{1,100}", "up to 100 of the letters A to Z, digits and _ + . -"),
}


def tracker_names(config: Config) -> list[str]:
    """Returns the configured trackers' names. Each also names its package, its extra and its module in `clients`."""
    return [name for name in dict.fromkeys(config.trainer.logger) if name not in ("console", "file")]


def missing_trackers(config: Config) -> Iterator[str]:
    """Yields an error message for each configured tracker that is not installed."""
    for name in tracker_names(config):
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):  # A folder of logs named `wandb` has a spec too.
            yield f"trainer.logger names {name}, which is not installed. Run `pip install {name}`, or take it out."


def tracker_conflicts(config: Config) -> Iterator[str]:
    """Yields an error message for each tracker setting that would be wrong on any machine."""
    trainer, names = config.trainer, tracker_names(config)
    for name, (pattern, rule) in _PROJECT_NAMES.items():
        if name in names and not re.fullmatch(pattern, trainer.project_name):
            yield f"{name} does not accept trainer.project_name={trainer.project_name}. Use {rule}"
    # The library would copy a login in the URL to its logs.
    if "wandb" in names and not re.fullmatch(r"|https?://[^@?\s]+", _environment(config).get("WANDB_BASE_URL", "")):
        yield (
            "trainer.wandb.host, or else WANDB_BASE_URL, must be a URL such as https://wandb.example, with no login "
            "in it. Put the key in WANDB_API_KEY."
        )


class Trackers:
    """Sends a run's entries to all configured trackers.

    Nothing is recorded before `start`. Leaving the context waits up to `FINISH_TIMEOUT_S` for the uploads.
    """

    def __init__(self, config: Config, in_sweep: bool = False) -> None:
        self.config = config
        self.run_name = config.trainer.experiment_name
        if in_sweep:
            self.run_name += f"-{Path(config.trainer.default_local_dir).name}"  # The run's number.
        self.relays: list[Relay] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._finish(failed=error_type is not None)

    def _finish(self, failed: bool) -> None:
        deadline = time.monotonic() + FINISH_TIMEOUT_S
        try:
            for relay in self.relays:
                relay.send(End(failed))
            for relay in self.relays:
                relay.wait(deadline - time.monotonic())
        finally:
            for relay in self.relays:
                relay.abandon()
            self.relays = []

    def start(self, run_folder: Path, run_id: str, first_step: int, say: Callable[[str], None]) -> None:
        """Starts each tracker's process.

        After a restart of the workers, call it again: the trackers then continue as they do for a resumed run.
        """
        self._finish(failed=True)
        trainer, config = self.config.trainer, shown_config(self.config)
        folder = run_folder / "trackers"
        setup = TrackerSetup(
            folder, run_id, trainer.project_name, self.run_name, trainer.wandb.group, config, first_step
        )
        for name in tracker_names(self.config):
            tracker_setup = replace(setup, offline=name == "tensorboard")
            self.relays.append(Relay(name, tracker_setup, _environment(self.config), say))

    def log(self, entry: Entry) -> None:
        for relay in self.relays:
            relay.send(entry)


def _environment(config: Config) -> dict[str, str]:
    """Returns the environment of a tracker's process."""
    # verl's trackers run in a Ray worker, so its commands pass their variables this way.
    ray_variables = config.ray_kwargs.ray_init.env_vars
    variables = {"WANDB_ERROR_REPORTING": "false", **os.environ}
    variables |= {name: value for name, value in ray_variables.items() if name.startswith(("WANDB_", "SWANLAB_"))}
    variables.pop("SWANLAB_DEBUG", None)  # It writes the saved key to a log in the run folder.
    if config.trainer.wandb.host:
        variables["WANDB_BASE_URL"] = config.trainer.wandb.host
    return variables
