"""Binds a locally started Ray cluster to the loopback interface, and stops its lookups of cloud metadata."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workers.liveness.leftovers import new_session_id


def starts_local_cluster(address: str | None) -> bool:
    """Returns whether this Ray address means starting a local cluster, as opposed to joining a running one."""
    return address in (None, "", "local")


def prepare_environment(address: str | None) -> None:
    """Sets the environment variables that turn off Ray's telemetry and keep a local cluster on loopback.

    Ray reads them as it is imported, so call this before anything can import it, users' code included.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # With auto-connect, a thread's call after shutdown would start a cluster without these rules.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if starts_local_cluster(address) or str(address).startswith(("127.", "localhost:")):
        # Despite its name, this is the switch on every system between loopback and the outward address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if starts_local_cluster(address):
        # Left to itself, Ray saves a token under the temporary HOME below, where workers never find it.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextlib.contextmanager
def bootstrap_home() -> Iterator[Path]:
    """Yields a temporary HOME for Ray's own processes. Keep it until they have finished starting.

    Even with usage statistics off, Ray asks cloud metadata addresses where it
    runs, unless it finds ~/ray_bootstrap_config.yaml.
    """
    with tempfile.TemporaryDirectory(prefix=f"lookonce-ray-home-{new_session_id()}") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield Path(home)
