"""Opens the executor that `trainer.executor` names."""

import contextlib

from conf.errors import ConfigError
from conf.schema import RayInitConfig
from workers.cluster.group import Executor
from workers.cluster.inline import InlineExecutor


def open_executor(name: str, ray_init: RayInitConfig) -> contextlib.AbstractContextManager[Executor]:
    """Returns the inline or the Ray executor as a context manager. Ray is imported only when it is used."""
    if name == "inline":
        return contextlib.closing(InlineExecutor(ray_init.env_vars))
    try:
        from workers.cluster.ray_executor import ray_executor
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}. Run `pip install ray`, or set trainer.executor=inline.") from None
    return ray_executor(ray_init)
