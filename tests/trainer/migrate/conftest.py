from dataclasses import dataclass

import pytest

from conf.setting import walk
from tests.support.configs import compose_quickly
from trainer.migrate.__main__ import main


@dataclass
class Output:
    lines: list
    notes: str

    @property
    def overrides(self):
        return dict(line.split("=", 1) for line in self.lines)

    def settings(self, keys):
        """The values that these keys have once the overrides are composed, and found not to conflict."""
        # Each choice of groups costs a run of Hydra. The model's path is among the other lines.
        (config,) = compose_quickly([*(line for line in self.lines if not line.startswith("model=")), "device=cpu"])
        found = {key: getattr(holder, member.name) for key, holder, member in walk(config)}
        return {key: found[key] for key in keys}


@pytest.fixture
def migrate(tmp_path, capsys):
    def run(tool, content, status=0, options=(), name="job.sh"):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        capsys.readouterr()
        found, printed = main([tool, str(file), *options]), capsys.readouterr()
        assert status in (found, None), printed.err
        assert bool(printed.out) == (found == 0)
        return Output(printed.out.splitlines(), printed.err)

    return run
