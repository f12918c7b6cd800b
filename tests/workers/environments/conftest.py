import textwrap

import pytest

from conf.episode_schema import MultiTurnConfig
from workers.environments.sandbox import Sandbox


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes a file into the module's folder, and returns its path."""
    folder = tmp_path_factory.mktemp("code")

    def write_file(name, text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
        return str(folder / name)

    return write_file


@pytest.fixture(scope="module")
def start():
    """Starts a sandbox, which lasts to the end of the module."""
    sandboxes = []

    def start_sandbox(**settings):
        sandboxes.append(Sandbox(MultiTurnConfig(**settings)))
        return sandboxes[-1]

    yield start_sandbox
    for sandbox in sandboxes:
        sandbox.close()
