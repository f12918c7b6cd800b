"""The `lookonce` command, the help and the tab completion."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from conf.commands import COMMANDS, PROGRAM_VARIABLE
from conf.setting import walk
from tests.support.runs import lookonce
from trainer import main_ppo
from trainer.cli import main as front_door
from trainer.cli.compose import compose_runs
from trainer.cli.help import PAGES, exit_if_help_is_wanted
from trainer.cli.verl_sft import translate


def run(words):
    return subprocess.run(words, capture_output=True, text=True)


def test_the_help_lists_the_commands_and_imports_nothing_slow(tmp_path):
    python, script = lookonce(tmp_path)
    result = run([python, "-X", "importtime", script, "--help"])
    assert result.returncode == 0 and re.findall(r"^  ([a-z]+)  ", result.stdout, re.MULTILINE) == list(COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "trainer.cli.help" in imported and not imported & {"torch", "hydra", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("--version", 0, r"^lookonce \d+\.\d+"),
        ("", 2, "^usage: lookonce COMMAND"),
        ("trian", 2, r"Did you mean train\?"),
        ("recipe=smoke", 2, "`lookonce train KEY=VALUE`"),
    ],
)
def test_words_that_are_no_command(arguments, status, expected, monkeypatch, capsys):
    monkeypatch.setenv(PROGRAM_VARIABLE, "lookonce")
    monkeypatch.setattr("sys.argv", ["lookonce", *arguments.split()])
    assert front_door.main() == status
    assert re.search(expected, capsys.readouterr()[bool(status)])


def test_a_refusal_keeps_its_status_and_names_the_command_as_it_was_typed(tmp_path):
    python, script = lookonce(tmp_path)
    result = run([python, script, "sft", "algorithm=grpo"])
    assert result.returncode == 2 and f"run `{script} train`" in result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(tmp_path, name):
    python, script = lookonce(tmp_path)
    result = run([python, script, name, "--help"])
    assert result.returncode == 0 and result.stdout.startswith(f"usage: {script} {name}"), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_the_helps_example_and_ten_keys_are_real(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        exit_if_help_is_wanted(name, ["device=cpu", "-h"])
    _, _, example, keys, groups, *_ = capsys.readouterr().out.split("\n\n")
    words = shlex.split(example.replace("\\\n", ""))
    assert words[:4] == ["Example:", "python", "-m", COMMANDS[name].module]
    arguments, keys = words[4:], re.findall(r"^  (\S+)", keys, re.MULTILINE)
    assert len(keys) == 10 and "qwen3vl_235b" in groups and re.search("recipe .* smoke", groups, re.DOTALL)
    if name == "sft":
        arguments = translate(arguments)[0]
        keys = [word.partition("=")[0] for word in translate([f"{key}=1" for key in keys])[0][1:]]
    (config,) = compose_runs(["device=cpu", *arguments])
    assert set(keys) <= {key for key, _, _ in walk(config)}


@pytest.mark.slow
def test_bash_completes_commands_choices_and_keys(tmp_path, capsys):
    assert main_ppo.main(["-sc", "install=bash"]) == 0
    script, (python, program) = capsys.readouterr().out, lookonce(tmp_path)
    (tmp_path / "lookonce").write_text(f'#!/bin/sh\nexec "{python}" "{program}" "$@"')
    os.chmod(tmp_path / "lookonce", 0o755)
    expected = {
        f"{sys.executable} -m trainer.plan device=npu model=qwen3vl_3": "qwen3vl_30b qwen3vl_32b",
        f"{sys.executable} other.py mod": "",
        "./lookonce generate trainer.nn": "trainer.nnodes=",
        "./lookonce export mod": "",
        "./lookonce g": "generate ",
        "./lookonce ": " ".join(f"{name} " for name in COMMANDS),
    }
    for line in expected:
        script += f'\nCOMP_LINE="{line}" COMP_POINT=999 _lookonce {line.split()[0]}; echo "${{COMPREPLY[*]}}"'
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == list(expected.values())
