"""What a config only names counts as a setting: data, users' code, prompt files and the chat template."""

import shutil
import sys
from dataclasses import replace

import pytest

from conf.frozen import with_values
from tests.support.editors import save_again
from tests.support.reading import checked_job
from tests.support.runs import ACTOR, MODEL
from tests.support.samples import RECORDS, write_records
from trainer.checkpoints.inputs import input_fingerprints

REWARD = "reward.custom_reward_function"
CODE = (
    "from edited_helper import WEIGHT\n\ndef compute_score(solution_str, **_):\n    return WEIGHT * len(solution_str)\n"
)


def append(file, text):
    file.write_text(file.read_text() + text)


def test_an_edit_is_named_as_a_changed_setting_is(train, checkpoint, tmp_path, capsys, caplog):
    model, rows = shutil.copytree(checkpoint(), tmp_path / "model"), write_records(tmp_path / "a.parquet", RECORDS)
    texts = {"reward.py": CODE, "edited_helper.py": "WEIGHT = 1\n", "system.txt": "Be brief.\nBe right.\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    settings = {f"{MODEL}.path": model, "data.train_files": rows, f"{REWARD}.path": tmp_path / "reward.py"}
    settings |= {"data.system_prompt": tmp_path / "system.txt", "trainer.save_freq": 1, "data.train_batch_size": 1}
    run = train(settings)

    for file in (*(tmp_path / name for name in texts), model / "config.json", model / "chat_template.jinja"):
        save_again(file, "crlf")
    train(settings, into=run)
    assert "already ended" in capsys.readouterr().out and "changed" not in caplog.text

    write_records(rows, RECORDS[::-1])
    for file in (*(tmp_path / name for name in texts), model / "chat_template.jinja"):
        append(file, "# Edited.")
    settings |= {"trainer.critic_warmup": 1, f"{REWARD}.reward_kwargs.style": "terse"}
    names = ["chat template", "trainer.critic_warmup", f"{REWARD}.reward_kwargs.style"]
    names += [
        f"data.train_files (the contents of {rows})",
        f"data.system_prompt (the contents of {tmp_path}/system.txt)",
    ]
    names += [f"{REWARD}.path (the contents of {tmp_path / name})" for name in ("reward.py", "edited_helper.py")]
    train(settings, status=2, into=run)
    refusal = capsys.readouterr().err
    train({**settings, "trainer.total_training_steps": 2}, into=run)
    for message in (refusal, caplog.text, (run.folder / "manifest.json").read_text()):
        assert [name for name in names if name not in message] == []


@pytest.fixture(scope="module")
def job(one_step):
    return checked_job(one_step)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reward.functions", ["accuracy", "{folder}/unimported/code.py:score"]),
        ("reward.functions", ["unimported.code.score"]),
        ("reward.functions", ["unimported.code:score"]),
        ("reward.plugins", ["{folder}/unimported/code.py"]),
        (f"{REWARD}.path", "pkg://unimported.code"),
        (f"{REWARD}.path", "pkg://plain.folders.unimported.code"),
        ("algorithm.adv_estimator", "{folder}/unimported/code.py:estimate"),
        (f"{ACTOR}.policy_loss.loss_mode", "unimported.code.loss"),
    ],
    ids=str,
)
def test_code_is_found_without_importing_it(job, tmp_path, monkeypatch, key, value):
    (package := tmp_path / ("plain/folders" if "plain" in value else "") / "unimported").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "code.py").write_text("from . import near\nimport unimported.far, json\n")
    for name in ("near", "far", "unused"):
        (package / f"{name}.py").write_text("import code")
    monkeypatch.syspath_prepend(tmp_path)
    value = (
        [item.format(folder=tmp_path) for item in value] if isinstance(value, list) else value.format(folder=tmp_path)
    )
    edited = replace(job, config=with_values(job.config, {key: value}))
    for name in ("code", "near", "far", "unused"):
        before = input_fingerprints(edited)
        append(package / f"{name}.py", "\nx = 1")
        changed = [label for label, fingerprint in input_fingerprints(edited).items() if fingerprint != before[label]]
        assert changed == [f"{key} (the contents of {package}/{name}.py)"] * (name != "unused")
    assert "unimported" not in sys.modules


def test_one_changed_character_in_a_large_data_file(check, tmp_path):
    line = '{"prompt": "Find x.", "answer": "7", "notes": "%s"}\n'
    (file := tmp_path / "rows.jsonl").write_text(line % ("a" * 10**5) + line % ("a" * 10**7))
    before, text = input_fingerprints(check(file)), file.read_text()
    file.touch()
    assert input_fingerprints(check(file)) == before
    file.write_text(text[: 10**5] + text[10**5 :].replace('"7"', '"8"'))
    assert input_fingerprints(check(file)) != before
