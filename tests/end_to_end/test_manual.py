"""The tutorial runs, the guides' commands compose, and the manual's links lead somewhere."""

import importlib
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from conf.commands import COMMANDS
from conf.generate_settings import for_generation
from tests.support.runs import Run, code_blocks, read_lines
from trainer.cli.compose import compose_runs
from trainer.cli.verl.command import read_command

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
GUIDES = sorted(f"guides/{file.name}" for file in (DOCS / "guides").glob("*.md"))


def save_files(page):
    """Writes each block that follows a line like "Save this as `name`:" into the working folder."""
    for name, text in re.findall(r"`(\w+\.\w+)`:\n\n```\w+\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M):
        Path(name).write_text(text)


def commands(page):
    lines = "".join(code_blocks(page, "bash")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, capsys, checkpoint):
    monkeypatch.chdir(tmp_path)
    save_files("tutorial.md")
    job = Path("job.yaml").read_text().replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(checkpoint("tiny_smolvlm")))
    Path("job.yaml").write_text(job)
    tiny = ["device=cpu", "data.max_pixels=4096", "reward.timeout_s=null", "trainer.total_training_steps=2"]

    for program, *words in commands("tutorial.md"):
        if program == "python":
            runpy.run_path(words[0])
        elif program == "lookonce":
            module = importlib.import_module(COMMANDS[words[0]].module + ".__main__" * (words[0] != "train"))
            assert module.main([*words[1:], *tiny]) == 0

    printed = capsys.readouterr().out
    assert code_blocks("tutorial.md", "json")[0] in Path("train.jsonl").read_text()
    assert "compute_score: 1 and 0; 1 and 0; 1 and 0" in printed
    assert [len(row["responses"]) for row in read_lines("before.jsonl")] == [8] * 20
    run = Run(tmp_path / "runs/tomatoes")
    assert "val-core/val/acc/mean@1" in run.metrics[-1] and (run.folder / "report.html").is_file()
    # The evaluation is of the trained model, and of the pictures that it was not trained on.
    validated = [row["outputs"] for row in read_lines(run.folder / "val_results/2.jsonl")]
    assert [row["responses"] for row in read_lines("after.jsonl")] == validated
    assert not {*map(json.dumps, read_lines("val.jsonl"))} & {*map(json.dumps, read_lines("train.jsonl"))}
    assert re.search(r"^pictures/ripe/12\.png .*^pictures/unripe/0\.png ", printed, re.S | re.M)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["../README.md", *GUIDES])
def test_the_commands_compose(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in ("tutorial.md", "guides/gpu-node.md", page):
        save_files(source)
    jobs = []
    for program, *words in commands(page):
        if program in ("scripts/train.sh", "scripts/install.sh"):
            jobs.append(("train", words))
        elif program == "lookonce" and words[0] in ("train", "plan", "generate") and "${args[@]}" not in words:
            jobs.append((words[0], words[1:]))
    assert jobs
    for name, arguments in jobs:
        for config in compose_runs(arguments):
            if name == "generate":
                for_generation(config, read_command(arguments).typed)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each link within the repository."""
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in [ROOT / "README.md", *DOCS.rglob("*.md"), *ROOT.glob("recipe/*/README.md")]
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_lists_every_page():
    assert set(DOCS.rglob("*.md")) - {file for file, _ in links(DOCS / "README.md")} == {DOCS / "README.md"}
