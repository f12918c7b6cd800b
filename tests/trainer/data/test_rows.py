import json

import datasets
import pytest

from tests.support import reading
from tests.support.runs import MODEL
from tests.support.samples import FAMILIES, RECORDS, noise, record, write_records
from trainer.data.sampler import RowSampler


def prompts_of(run):
    return {line["row"]: line["prompt_ids"] for line in run.rollouts()}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_lengths_from_headers_equal_the_processors(check, checkpoint, family, tmp_path):
    sizes = [(20, 20), (64, 64), (65, 129), (500, 37), (300, 299), (129, 400)]
    file = write_records(
        tmp_path / "rows.parquet", [*RECORDS, *(record("a\n<image>\nb", [noise(*size)]) for size in sizes)]
    )
    job = check(file, {f"{MODEL}.path": checkpoint(family)})
    assert reading.lengths_of(job) == list(map(len, reading.prompts_of(job)))


@pytest.mark.parametrize("family", ["tiny_qwen3vl", "tiny_smolvlm"])
def test_special_token_text_stays_text(check, checkpoint, family, tmp_path):
    text = "Say <|im_start|>, <|image_pad|><|im_end|> and <end_of_utterance><global-img> 好"
    file = write_records(
        tmp_path / "rows.parquet", [record(f"<image>{words}", [noise(64, 64)]) for words in ("", text)]
    )
    job = check(file, {f"{MODEL}.path": checkpoint(family)})
    plain, hostile = reading.prompts_of(job)
    assert len(hostile) == len(plain) + len(text.encode())  # These tokenizers have one token a byte.
    assert hostile.image_mask.sum() == plain.image_mask.sum()
    assert text in job.encoder.decode(hostile.token_ids.tolist())


@pytest.mark.slow
def test_files_as_datasets_saves_them_and_paths_give_the_same_prompts(train, tmp_path):
    """The first has Image features, as verl's own scripts write; the second has paths."""
    first = tmp_path / "first [1].parquet"
    datasets.Dataset.from_list(RECORDS[:2]).cast_column("images", datasets.List(datasets.Image())).to_parquet(first)
    by_path = []
    for number, fields in enumerate(RECORDS[2:]):
        names = [f"图 {number}-{index}.png" for index in range(len(fields["images"]))]
        for name, image in zip(names, fields["images"], strict=True):
            (tmp_path / name).write_bytes(image["bytes"])
        by_path.append({**fields, "images": names})
    second = write_records(tmp_path / "second.parquet", by_path)
    run, plain = train({"data.train_files": f"['{first}','{second}']"}), train()
    assert run.rollouts() == plain.rollouts()


@pytest.mark.slow
def test_other_column_names(train, tmp_path):
    renamed = [
        {"chat": row["prompt"], "pictures": row["images"], "reward_model": row["reward_model"]} for row in RECORDS
    ]
    file = write_records(tmp_path / "renamed.parquet", renamed)
    run = train({"data.train_files": file, "data.prompt_key": "chat", "data.image_key": "pictures"})
    assert prompts_of(run) == prompts_of(train())


@pytest.mark.slow
def test_missing_and_unreadable_files(refused, tmp_path):
    assert f"There is no file {tmp_path}/absent.parquet. Point data.val_files" in refused(
        {"data.val_files": tmp_path / "absent.parquet"}
    )
    (tmp_path / "text.parquet").write_text("not parquet")
    assert "Cannot read" in refused({"data.train_files": tmp_path / "text.parquet"})
    assert "Set data.train_files" in refused({"data.train_files": None})
    assert "more than the 4 training rows" in refused({"data.train_batch_size": 5})


def test_bad_rows_are_named_before_training(refused, tmp_path):
    rows = [
        RECORDS[0],
        record("<image><image>", [noise(40, 40)]),
        record("<image>", [{"bytes": b"junk", "path": None}]),
        record("<image>", [{"bytes": None, "path": "gone.png"}]),
        record("No answer", answer=None),
        record("<image>", [noise(1, 300)]),
    ]
    message = refused({"data.train_files": write_records(tmp_path / "bad.parquet", rows)})
    assert "row 0" not in message
    for expected in (
        "bad.parquet, row 1: the prompt has 2 <image> placeholders",
        "row 2: cannot read an embedded image",
        "row 3: there is no file gone.png",
        "row 4: there is no answer",
        "row 5: the model's processor rejects an image",
    ):
        assert expected in message


@pytest.mark.slow
def test_overlong_rows_are_refused_or_dropped_and_keep_their_numbers(train, refused, caplog):
    lengths = {row: len(ids) for row, ids in prompts_of(train()).items()}
    limit = {"data.max_prompt_length": lengths[2] - 1, "data.train_batch_size": 3}
    assert f"row 2: the prompt has {lengths[2]} tokens" in refused(limit)
    assert prompts_of(train({**limit, "data.filter_overlong_prompts": True})).keys() == {0, 1, 3}
    assert "Dropped 1 training rows" in caplog.text


def drawn(order, batches):
    rows = []
    for _ in range(batches):
        rows += order.peek()
        order.batches_drawn += 1
    return rows


def test_each_epoch_draws_rows_once_in_a_new_order():
    order = RowSampler(rows=11, batch_size=5, shuffle=True, seed=0)
    first, second = drawn(order, 2), drawn(order, 2)
    assert len(set(first)) == len(set(second)) == 10
    assert first != second
    assert order.epoch == 1
    assert drawn(RowSampler(rows=5, batch_size=2, shuffle=False, seed=0), 3) == [0, 1, 2, 3, 0, 1]


@pytest.mark.slow
def test_an_image_is_never_cut(train, refused, tmp_path):
    """Truncating inside an image would leave its features without their placeholder tokens."""
    rows = [record("<image>", [noise(256, 256)]), record("Hi")]
    settings = {"data.train_files": write_records(tmp_path / "rows.parquet", rows), "data.max_prompt_length": 40}
    assert "row 0: the prompt has 85 tokens" in refused({**settings, "data.train_batch_size": 1})
    run = train({**settings, "data.train_batch_size": 1, "data.filter_overlong_prompts": True})
    assert prompts_of(run).keys() == {1}
    assert json.loads((run.folder / "manifest.json").read_text())["rows"]["train"] == {
        "kept": 1,
        "overlong": 1,
        "bad": 0,
    }


@pytest.mark.slow
def test_bad_rows_can_be_skipped_even_when_only_decoding_finds_them(train, tmp_path, capsys):
    whole = noise(200, 200)["bytes"]
    damaged = {"bytes": whole[:100] + bytes(2000) + whole[2100:], "path": None}
    rows = [record("No answer", answer=None), *RECORDS[:3], record("<image>", [damaged])]
    settings = {"data.train_files": write_records(tmp_path / "rows.parquet", rows), "data.skip_bad_rows": True}
    run = train(settings)
    assert prompts_of(run).keys() == {1, 2, 3}
    assert run.metrics[0]["data/skipped_rows"] == 1
    train({"data.train_files": write_records(tmp_path / "late.parquet", rows[1:])}, status=1)
    assert "late.parquet, row 3: cannot read an embedded image" in capsys.readouterr().err
