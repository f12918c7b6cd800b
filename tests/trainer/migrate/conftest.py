from dataclasses import dataclass

import pytest

from trainer.migrate.__main__ import main


@dataclass
class Output:
    lines: list
    notes: str

    @property
    def overrides(self):
        return dict(line.split("=", 1) for line in self.lines)


@pytest.fixture
def migrate(tmp_path, capsys):
    def run(tool, content, status=0):
        file = tmp_path / "job.sh"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        capsys.readouterr()
        found, printed = main([tool, str(file)]), capsys.readouterr()
        assert status in (found, None), printed.err
        assert bool(printed.out) == (found == 0)
        return Output(printed.out.splitlines(), printed.err)

    return run
