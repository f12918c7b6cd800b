"""`FILE.generation/`, beside the output: the settings, each finished batch's answers, and the final metrics."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from conf.errors import ConfigError
from conf.paths import create_once
from conf.saved import differing_keys, flat
from conf.schema import Config
from conf.text_files import read_json
from trainer.generate.answers import Answers
from workers.checksums import checksum

_SETTINGS, _OUTPUT, _UNFINISHED = "settings.json", "output.json", ".unfinished"
_FORMAT = {"format version": 1}
_BATCH = re.compile(r"rows_(\d+)_to_(\d+)\.answers")


class WorkFolder:
    """A context manager that keeps other commands out of the folder. Each file in it is whole or absent."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = output.with_name(f"{output.name}.generation")
        self.metrics = self.path / "metrics.json"
        self.unfinished = self.path / _UNFINISHED  # A file is written here, and then given its name.
        self.has_output = False  # Whether an earlier command has written it.
        self._lock: int | None = None

    def __enter__(self) -> Self:
        self.refuse_others_files()
        if self.path.exists():
            self._take_lock()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self.unfinished.unlink(missing_ok=True)
            os.close(self._lock)

    def refuse_others_files(self) -> None:
        """Raises ConfigError if the output or the folder exists, and this command did not write it."""
        if os.path.lexists(self.path) and not (self.path / _SETTINGS).is_file():
            raise ConfigError(f"{self.path} exists, and this command did not write it. Change data.output_path.")
        self.has_output = os.path.lexists(self.output)
        if self.has_output and not self._wrote_output():
            raise ConfigError(
                f"{self.output} exists, and is not what this command wrote. Set data.output_path to a new file."
            )

    def open(self, settings: dict[str, Any], filters: dict[str, Any]) -> None:
        """Makes the folder, or refuses to go on with other settings. The `filters` count once the output exists."""
        settings = json.loads(json.dumps(_FORMAT | settings))
        text = json.dumps(settings, indent=1) + "\n"
        try:
            create_once(self.path, lambda folder: _write_durably(folder / _SETTINGS, [text]))
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error.strerror}. Change data.output_path.") from None
        self._take_lock()
        if not _FORMAT.keys() <= (earlier := read_json(self.path / _SETTINGS)).keys():
            raise ConfigError(f"{self.path} exists, and this command did not write it. Change data.output_path.")
        # An earlier release's file lacks the keys that were added since. It behaved as their defaults do.
        added = {key: value for key, value in flat(asdict(Config())) if key in settings and key not in earlier}
        if changed := differing_keys([earlier | added, settings]):
            if self.rows_done or self.has_output:
                raise ConfigError(
                    f"{self.path} has responses that were made with another {', '.join(changed)}. "
                    "Restore that to resume, or set data.output_path to a new file."
                )
            self._put(_SETTINGS, [text])
        if self.has_output and (changed := differing_keys([read_json(self.path / _OUTPUT)["filters"], filters])):
            raise ConfigError(
                f"{self.output} was written with another {', '.join(changed)}. Move it away and run this command "
                "again, which filters the same responses anew."
            )

    @property
    def rows_done(self) -> int:
        return max((end for end, _ in self._batches()), default=0)

    def add(self, positions: range, answers: list[Answers]) -> None:
        lines = (json.dumps(asdict(own)) + "\n" for own in answers)
        self._put(f"rows_{positions.start}_to_{positions.stop}.answers", lines)

    def answers(self) -> Iterator[Answers]:
        """Yields the saved answers in the rows' order, reading one at a time."""
        for _, file in self._batches():
            with file.open(encoding="utf-8") as lines:
                for line in lines:
                    try:
                        answers = Answers.from_json(json.loads(line))
                    except (ValueError, KeyError, TypeError):
                        raise ConfigError(f"{file} is damaged. Delete it, and run the same command again.") from None
                    yield answers

    def save_metrics(self, metrics: dict[str, float]) -> None:
        self._put(self.metrics.name, [json.dumps(metrics, indent=1) + "\n"])

    def publish(self, filters: dict[str, Any]) -> None:
        """Makes the file at `unfinished` the output. It never replaces a file, even one that has appeared meanwhile."""
        with self.unfinished.open("rb") as file:
            os.fsync(file.fileno())
        record = json.dumps({"checksum": checksum(self.unfinished), "filters": filters})
        _write_durably(self.path / _OUTPUT, [record + "\n"])  # No one reads it before the output exists.
        try:
            os.link(self.unfinished, self.output)
        except OSError:  # Some file systems have no hard links.
            if os.path.lexists(self.output):
                raise ConfigError(f"{self.output} has appeared meanwhile. Move it away, and run this again.") from None
            self.unfinished.rename(self.output)
        self.unfinished.unlink(missing_ok=True)

    def _batches(self) -> Iterator[tuple[int, Path]]:
        """Yields each batch's end and file, from the first row on and up to any gap."""
        names = filter(None, map(_BATCH.fullmatch, sorted(os.listdir(self.path))))
        by_start, done = {int(name[1]): name for name in names}, 0
        while name := by_start.get(done):
            done = int(name[2])
            yield done, self.path / name[0]

    def _put(self, name: str, lines: Iterable[str]) -> None:
        _write_durably(self.unfinished, lines)
        self.unfinished.replace(self.path / name)

    def _wrote_output(self) -> bool:
        with contextlib.suppress(OSError, ConfigError, KeyError):
            return read_json(self.path / _OUTPUT)["checksum"] == checksum(self.output)
        return False

    def _take_lock(self) -> None:
        if self._lock is not None:
            return
        handle = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            raise ConfigError(f"Another command is writing {self.output}. Wait, or change data.output_path.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        self._lock = handle
        # After a kill in `publish` it is a second name of the output, which writing to it would destroy.
        self.unfinished.unlink(missing_ok=True)


def _write_durably(file: Path, lines: Iterable[str]) -> None:
    with file.open("w", encoding="utf-8") as stream:
        stream.writelines(lines)
        stream.flush()
        os.fsync(stream.fileno())
