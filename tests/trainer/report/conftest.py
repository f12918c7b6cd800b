import base64
import io
import json
from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest
import yaml
from PIL import Image

from conf.saved import saved_config
from conf.schema import Config
from trainer.metrics.validation import RowResult, validation_metrics
from trainer.report.__main__ import main


def write_lines(file, lines):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def changed(values, changes):
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = values
        for own in sections:
            section = section[own]
        section[name] = value
    return values


@pytest.fixture
def write_run(tmp_path):
    """A run folder without the training. `scores` is by step: each row's `acc`, or those by set."""

    def write(name="run", scores=None, steps=4, config=None, manifest=None, file="/data/val.json", **parts):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        own = {"trainer.default_local_dir": str(folder), "data.val_files": [file], **(config or {})}
        (folder / "config.yaml").write_text(yaml.safe_dump(changed(saved_config(Config()), own)))
        described = {
            "format_version": 1,
            "versions": {"torch": "2.14.1", "vllm": None},
            "commit": "abc",
            "hardware": {"platform": "Linux", "cores": 2, "devices": ["H100"] * 8},
            "data": {file: {"rows": 1000, "fingerprint": parts.get("fingerprint", "f" * 64)}},
            "model": {"path": "org/model", "fingerprints": {"config.json": "1"}, "chat_template": "c" * 64},
        }
        (folder / "manifest.json").write_text(json.dumps(changed(described, manifest or {})))
        records = {step: parts.get("metrics", training_metrics)(step) for step in range(1, steps + 1)}
        for step, sets in (scores or {}).items():
            named = sets if isinstance(sets, dict) else {"val": sets}
            values = [(name, value) for name, own in named.items() for value in own]
            rows = [
                RowResult(name, row, f"{file}, row {row}", "7", ["7"], {parts.get("variable", "acc"): [value]}, False)
                for row, (name, value) in zip(parts.get("rows", range(len(values))), values, strict=True)
            ]
            write_lines(folder / f"val_results/{step}.jsonl", map(vars, rows))
            records[step] = records.get(step, {}) | validation_metrics(rows) | {"timing_s/testing": 2}
        write_lines(
            folder / "metrics.jsonl", ({"training/global_step": own, **records[own]} for own in sorted(records))
        )
        for step, groups in parts.get("samples", {}).items():
            write_lines(folder / f"samples/{step}.jsonl", groups)
        return folder

    return write


def training_metrics(step):
    timings = {"timing_s/step": 10, "timing_s/gen": 6, "timing_s/update_actor": 3}
    return {"critic/score/mean": step / 10, "actor/entropy": 1 / step, **timings}


@pytest.fixture
def group():
    Image.new("RGB", (48, 32), (255, 0, 255)).save(buffer := io.BytesIO(), "JPEG")
    picture = base64.b64encode(buffer.getvalue()).decode()

    def make(*responses, **changes):
        listed = [{"text": text, "score": score} for text, score in responses]
        return {"row": 3, "prompt": "How many?", "answer": "7", "pictures": [picture], "responses": listed} | changes

    return make


@dataclass
class Page(HTMLParser):
    elements: list = field(default_factory=list)
    texts: list = field(default_factory=list)

    def __post_init__(self):
        super().__init__()

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []

    def all(self, tag):
        return [attributes for own, attributes in self.elements if own == tag]

    @property
    def text(self):
        return " ".join(self.texts)


@pytest.fixture
def parse():
    def parsed(html):
        (page := Page()).feed(html)
        return page

    return parsed


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    """What the command prints."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@pytest.fixture
def page_of(report, parse):
    def page(folder):
        assert str(folder / "report.html") in report(folder)
        return parse((folder / "report.html").read_text(encoding="utf-8"))

    return page
