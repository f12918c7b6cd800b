"""A checkpoint or an export whose files are not as they were written is refused."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

from conf.errors import ConfigError
from tests.support.comparison import assert_same_run
from tests.support.editors import save_all_again
from tests.support.megatron_runs import layout, needs_megatron
from tests.support.runs import MODEL, RANKS
from trainer import export
from trainer.checkpoints import integrity
from trainer.checkpoints.huggingface import check_export
from trainer.checkpoints.store import Checkpoint

RELEASED = Path(__file__).parents[2] / "releases/8f5b900/full"
TENSORS = "actor/__0_0.distcp"
slow = pytest.mark.slow


def zero_a_block(file):
    data, middle = file.read_bytes(), file.stat().st_size // 2
    file.write_bytes((data[:middle] + bytes(4096) + data[middle + 4096 :])[: len(data)])


def cut(file):
    file.write_bytes(file.read_bytes()[:-9])


def change_a_digit(file):
    """JSON stays valid."""
    head, found, tail = file.read_bytes().rpartition(b"1" if b"1" in file.read_bytes() else b"m")
    assert found
    file.write_bytes(head + b"2" + tail)


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in files_in(folder)}


@pytest.mark.parametrize("damage", [zero_a_block, cut, change_a_digit, Path.unlink])
def test_damage_to_any_file_is_found_and_named(finished, damage):
    checkpoint, final = finished.folder / "global_step_2", finished.folder / "final"
    assert len(files_in(checkpoint)) >= 10 and len(files_in(final)) >= 8
    for file in [*files_in(checkpoint), *files_in(final)]:
        if file == final / "checksums.json" and damage is Path.unlink:  # That is how a user allows a change.
            continue
        whole = file.read_bytes()
        damage(file)
        with pytest.raises(ConfigError) as refusal:
            check_export(final) if final in file.parents else Checkpoint.open(finished.folder).check_tensors()
        assert str(file) in str(refusal.value) or (file.name, damage) == ("checksums.json", change_a_digit)
        if checkpoint in file.parents:
            assert f"The newest whole checkpoint is {finished.folder}/global_step_1." in str(refusal.value)
        file.write_bytes(whole)


def test_every_command_refuses_zeroed_tensors_and_its_advice_works(finished, unbroken, run_again, tmp_path, capsys):
    zero_a_block(file := finished.folder / "global_step_2" / TENSORS)
    before = contents(finished.folder)
    messages = [run_again(status=2), run_again({"trainer.total_training_steps": 3}, status=2)]
    assert export.main([str(finished.folder), str(tmp_path / "out")]) == 2
    for message in (*messages, capsys.readouterr().err):
        assert f"{file} does not match its checksum" in message
        assert f"The newest whole checkpoint is {finished.folder}/global_step_1." in message
    assert contents(finished.folder) == before and not (tmp_path / "out").exists()
    run_again(dict(word.split("=") for word in messages[1].split()[-2:]))
    assert_same_run(finished, unbroken)


def test_an_older_checkpoint_is_called_whole_only_if_it_is(finished):
    for step in (1, 2):
        zero_a_block(finished.folder / f"global_step_{step}" / TENSORS)
    with pytest.raises(ConfigError, match="Its run has no whole checkpoint"):
        Checkpoint.open(finished.folder).check_tensors()


def test_a_damaged_final_model_is_refused_and_can_be_exported_again(finished, unbroken, run_again, refused):
    final = finished.folder / "final"
    zero_a_block(final / "model.safetensors")
    assert f"{final}/model.safetensors does not match its checksum" in refused({f"{MODEL}.path": final})
    assert f"checksum. The newest whole checkpoint is {finished.folder}/global_step_2." in run_again(status=2)
    shutil.rmtree(final)
    run_again()
    assert contents(final) == contents(unbroken.folder / "final")


@pytest.mark.parametrize(
    "name", ["global_step_1/huggingface/tokenizer.json", "final/tokenizer.json", "final/model.safetensors"]
)
def test_format_1_has_no_checksums_but_a_cut_file_is_found(tmp_path, name):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    Checkpoint.open(run).check_tensors()
    check_export(run / "final")
    cut(run / name)
    with pytest.raises(ConfigError, match=r"tokenizer\.json|Cannot read the weights"):
        Checkpoint.open(run)
        check_export(run / "final")


@pytest.mark.parametrize("form", ["bom", pytest.param("utf16", marks=slow)])
def test_files_that_an_editor_saved_again_are_no_damage(finished, unbroken, run_again, tmp_path, form):
    run_id = json.loads((finished.folder / "manifest.json").read_bytes())["run_id"]
    save_all_again(finished.folder, form)
    assert "already ended" in run_again()
    assert export.main([str(finished.folder), str(tmp_path / "out")]) == 0
    assert integrity.read_checksums(tmp_path / "out") == {
        tmp_path / "out" / file.name: value
        for file, value in integrity.read_checksums(finished.folder / "final").items()
    }
    assert all(json.loads(file.read_text(encoding="utf-8")) for file in (tmp_path / "out").glob("*.json"))
    shutil.rmtree(finished.folder / "global_step_2")
    run_again()
    assert_same_run(finished, unbroken)
    assert json.loads((finished.folder / "manifest.json").read_bytes())["run_id"] == run_id


@pytest.mark.parametrize(
    "ranks",
    [pytest.param({RANKS: 2}, marks=slow), pytest.param(layout(2, tp=2), marks=[slow, needs_megatron])],
    ids=["fsdp2", "megatron"],
)
def test_the_ranks_compute_and_check_the_checksums_of_their_files(train, monkeypatch, capsys, ranks):
    read_by_driver, open_file = [], Path.open
    settings = {**ranks, "trainer.save_freq": 1}
    with monkeypatch.context() as watching:
        watching.setattr(Path, "open", lambda file, *a, **k: read_by_driver.append(file) or open_file(file, *a, **k))
        run = train(settings)
    listed = json.loads((run.folder / "global_step_1/checksums.json").read_text())
    for name in (TENSORS, "actor/__1_0.distcp", "actor/.metadata"):
        assert listed[name] == xxhash.xxh3_64_hexdigest((run.folder / "global_step_1" / name).read_bytes())
    # Only the export reads them, a tensor at a time.
    assert [file for file in read_by_driver if file.suffix == ".distcp" and "unfinished" in str(file)] == []

    zero_a_block(file := run.folder / "global_step_1/actor/__1_0.distcp")
    read_by_driver.clear()
    monkeypatch.setattr(Path, "open", lambda file, *a, **k: read_by_driver.append(file) or open_file(file, *a, **k))
    train({**settings, "trainer.total_training_steps": 2}, status=2, into=run)
    assert f"{file} does not match its checksum" in capsys.readouterr().err
    assert read_by_driver and [file for file in read_by_driver if file.suffix == ".distcp"] == []
