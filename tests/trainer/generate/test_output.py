"""The output keeps the user's columns, and reads back as the rows that it was made from."""

import datetime
import io
import json
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests.support import environments, samples
from tests.support.episodes import TURNS, with_environment
from tests.support.runs import MODEL, ROLLOUT, read_lines
from tests.support.turns import call
from trainer.data.media import read_into_memory
from trainer.episodes.progress import GroupProgress
from trainer.generate import answering, tables
from trainer.generate.answers import conversation_of
from trainer.generate.check import given_responses
from workers.batch import Response
from workers.turn import Turn

ADDED = {"responses", "scores", "truncated", "pass_rate"}
exhaustive = pytest.mark.exhaustive


def as_trained(job):
    rows = (job.train_rows[position] for position in range(len(job.train_rows)))
    return [(row.messages, list(map(read_into_memory, row.images)), repr(row.answer), row.data_source) for row in rows]


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@pytest.fixture
def varied(tmp_path):
    """A file that names its pictures by relative paths, in each way that a row can."""
    (folder := tmp_path / "data" / "pictures").mkdir(parents=True)
    for number in range(4):
        (folder / f"{number}.png").write_bytes(samples.noise(64, 70, number)["bytes"])
    with zipfile.ZipFile(folder.parent / "more.zip", "w") as archive:
        archive.writestr("4.png", samples.noise(64, 70, 4)["bytes"])
    parts = [{"type": "image", "image": "pictures/2.png"}, {"type": "text", "text": "Three?"}]
    records = [
        {"question": "<image>One?", "image": "pictures/0.png", "answer": 7, "notes": {"by": "Zoë\u2028"}},
        {"question": "Two? <img>pictures/1.png</img>", "answer": 7.5, "notes": {}},
        {"messages": [{"role": "user", "content": parts}], "answer": 8},
        {"question": "Four?", "images": '["pictures/3.png", "more.zip/4.png"]', "answer": 9},
    ]
    return write_lines(folder.parent / "quiz.jsonl", records)


@pytest.mark.parametrize("suffix", [pytest.param("jsonl", marks=exhaustive), "parquet"])
def test_relative_paths_and_mixed_types_train_as_they_did(generate, check, varied, suffix):
    output = generate({"data.train_files": varied}, into=f"far/away/out.{suffix}")
    assert as_trained(check(output.file)) == as_trained(before := check(varied))
    first = check(output.file).train_rows[0]
    assert first.media_columns == {"image": "../../data/pictures/0.png"}
    assert first.columns["notes"] == before.train_rows[0].columns["notes"]


def test_embedded_images_train_from_json_lines(generate, check, settings):
    assert as_trained(check(generate(into="a.jsonl").file)) == as_trained(check(settings["data.train_files"]))


def test_columns_keep_their_types_and_labels_their_names(generate, check, tmp_path):
    features = {"answer": datasets.ClassLabel(names=["no", "yes"]), "id": datasets.Value("int8")}
    columns = {"problem": ["A?", "B?"], "answer": [1, 0], "id": [3, 4], "day": [datetime.date(2020, 1, 2)] * 2}
    rows = datasets.Dataset.from_dict(columns | {"scores": ["mine"] * 2})
    rows.cast(datasets.Features({**rows.features, **features})).to_parquet(file := tmp_path / "rows.parquet")
    assert "own scores" in generate({"data.train_files": file}, status=2).printed
    output = generate({"data.train_files": file, "generate.column_prefix": "new_"})
    assert as_trained(check(output.file)) == as_trained(check(file))
    kept = ["problem", "id", "day", "scores"]
    assert pq.read_table(output.file, columns=kept).equals(pq.read_table(file, columns=kept))
    assert {f"new_{name}" for name in ADDED} <= output.rows[0].keys()


@pytest.mark.parametrize(
    "cells",
    [[None, [], [1]], [{"a": None}, {"a": [b"x"]}], [1, 2.0], [True, 1], [{"a": 1}, {"b": 1}], ["\ud800"], [2**70]],
    ids=ascii,
)
def test_any_cells_read_back_from_parquet(tmp_path, monkeypatch, cells):
    monkeypatch.setattr(tables, "_GROUP_ROWS", 1)
    tables.write_parquet(tmp_path / "a.parquet", lambda: ({"cell": cell} for cell in cells), [], set())
    column = pq.read_table(tmp_path / "a.parquet")["cell"]
    read = list(map(json.loads, column.to_pylist())) if column.type == pa.json_() else column.to_pylist()
    assert repr(read) == repr(cells)


def score_given(generate, tmp_path, responses, changes=None, **options):
    """Scores each row's responses with `by_digits`. It starts no engine."""
    records = [{"problem": "Why?", "answer": "a", "id": id_, "responses": own} for id_, own in enumerate(responses)]
    given = {"data.train_files": write_lines(tmp_path / "given.jsonl", records), "generate.responses_key": "responses"}
    return generate(given | {"reward.custom_reward_function.name": "by_digits"} | (changes or {}), **options)


GIVEN = [["11", "01", "03", "00"], ["10", "10", "12", "12."], ["00", "00", "00", "00"], ["fails", "12", "05", "05"]]


def test_filter_by_pass_rate_goes_by_acc_and_leaves_failures_out(generate, tmp_path):
    output = score_given(generate, tmp_path, GIVEN, {"generate.min_pass_rate": 0.25, "generate.max_pass_rate": 0.9})
    assert [(row["id"], row["pass_rate"]) for row in output.rows] == [(0, 0.25), (3, 1 / 3)]
    assert output.rows[1]["scores"] == [None, 1.2, 0.5, 0.5]
    assert "Dropped rows: 1 over max_pass_rate, 1 under min_pass_rate." in output.printed
    assert [output.metrics[f"generate/rows_with_right/{right}"] for right in range(5)] == [1, 1, 0, 0, 1]
    assert output.metrics["generate/tied_group_ratio"] == 0.25
    assert output.metrics["val-core/given/acc/pass@2"] == pytest.approx((1 / 2 + 1 + 0 + 2 / 3) / 4)
    nothing = score_given(generate, tmp_path, GIVEN[2:], {"generate.min_pass_rate": 1}, status=1)
    assert "No row is left" in nothing.printed and not nothing.file.exists()


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"keep_best": 4}, [(0, "11"), (1, "12"), (1, "12."), (1, "10"), (3, "12")]),
        ({"min_score": 0.5, "keep_best": 2}, [(0, "11"), (1, "12"), (1, "12."), (3, "12"), (3, "05")]),
        ({"output": "pairs"}, [(0, "11", "00"), (1, "12", "10"), (3, "12", "05")]),
    ],
)
def test_rejection_sampling_keeps_the_best_distinct_responses(generate, tmp_path, changes, kept):
    changes = {f"generate.{name}": value for name, value in ({"output": "sft"} | changes).items()}
    rows = score_given(generate, tmp_path, GIVEN, changes | {"data.prompt_template": "{prompt} Think."}).rows
    assert [
        (row["id"], row["messages"][1]["content"], *filter(None, [row.get("rejected_response")])) for row in rows
    ] == kept
    assert rows[0]["messages"] == [{"role": "user", "content": "Why? Think."}, {"role": "assistant", "content": "11"}]


@pytest.mark.parametrize("suffix", [pytest.param("jsonl", marks=exhaustive), "parquet"])
def test_sft_rows_keep_their_prompt_pictures_and_answer(generate, check, varied, suffix):
    turns = (("user", "One?"), ("assistant", "Wrong"), ("user", "Again?"), ("assistant", "8"))
    records = [
        {"messages": [{"role": role, "content": text} for role, text in turns]},
        {"problem": "<image>Two?", "image": "pictures/0.png", "images": None, "answer": "7", "solution": "Working"},
    ]
    file = write_lines(varied.with_name("given.jsonl"), [own | {"responses": ["<think>Hm"]} for own in records])
    job = {"data.prompt_template": "{prompt} Think.", "data.response_prefix": "<think>"}
    given = {"generate.responses_key": "responses", "generate.output": "sft", "generate.min_score": -1}
    output = generate(job | given | {"data.train_files": file}, into=f"sft.{suffix}")
    sft = check(output.file, job | {"algorithm": "sft", "data.system_prompt": "Another."})
    assert as_trained(sft) == as_trained(check(file, job))
    assert [turn.text for row in range(2) for turn in sft.train_rows[row].target.turns] == ["<think>Hm"] * 2


def test_a_resets_prompt_replaces_all_of_the_rows(generate, check, varied, monkeypatch):
    prompt = [("user", "Door 1?"), ("assistant", "Shut."), ("user", "Door 2?")]
    reset = Turn("", observation=tuple((role, (text,)) for role, text in prompt))
    monkeypatch.setattr(answering, "conversation_of", lambda *own: conversation_of(*own[:-1], reset))
    frames = [f"pictures/{number}.png" for number in range(4)]
    record = {"problem": "<video>Why?", "videos": [frames], "system": "Be long.", "answer": "7", "responses": ["Open."]}
    job = {"data.train_files": write_lines(varied.with_name("given.jsonl"), [record]), "generate.min_score": -1}
    output = generate(job | {"generate.responses_key": "responses", "generate.output": "sft"})
    row = check(output.file, {"algorithm": "sft", "data.prompt_template": "{prompt} Think."}).train_rows[0]
    assert (row.messages, row.videos, [turn.text for turn in row.target.turns]) == (prompt, [], ["Open."])


def test_sft_rows_have_the_prompt_and_no_truncated_response(generate, check, varied):
    job = {"data.train_files": varied, "data.system_prompt": "Be brief.", "data.response_prefix": "So:"}
    job |= {"reward.custom_reward_function.path": None, "reward.functions": "[]", "data.max_response_length": 4}
    plain, sft = generate(job).rows, generate(job | {"generate.output": "sft", "generate.keep_best": 3}, "a/sft.jsonl")
    assert "scores" not in plain[0] and any(any(row["truncated"]) for row in plain)
    pairs = (zip(row["responses"], row["truncated"], strict=True) for row in plain)
    whole = [{text for text, is_cut in own if text.strip() and not is_cut} for own in pairs]
    assert sorted(row["messages"][-1]["content"] for row in sft.rows) == sorted(f"So:{t}" for own in whole for t in own)
    prompts = [row[:2] for row in as_trained(check(varied, {"data.system_prompt": "Be brief."}))]
    expected = [prompt for prompt, own in zip(prompts, whole, strict=True) for _ in own]
    assert [row[:2] for row in as_trained(check(sft.file))] == expected


@pytest.mark.slow
def test_an_environments_reset_gives_the_prompt_and_its_own_reward(generate, check):
    job = with_environment("Greeting", max_tokens_per_turn=60) | {"generate.output": "sft", "generate.min_score": 2}
    template = {f"{MODEL}.custom_chat_template": "with_tools", "data.max_prompt_length": 1500}
    output = generate(job | template | {f"{ROLLOUT}.n": 2})
    assert len(check(output.file, template | {"algorithm": "sft"}).train_rows) == len(samples.RECORDS)
    for row, record in zip(output.rows, samples.RECORDS, strict=True):
        assert row["messages"][-2]["content"].endswith(" Door 1.") and row["score"] >= 2
        assert [image["bytes"] for image in row["images"]] == [image["bytes"] for image in record["images"]]


@pytest.mark.slow
def test_an_episode_becomes_messages_with_its_whole_pictures(generate):
    job = with_environment("Poster", max_tokens_per_turn=60) | {"generate.output": "sft", "generate.min_score": 0}
    output = generate(job | {f"{ROLLOUT}.n": 2})
    for row, record in zip(output.rows, samples.RECORDS, strict=True):
        assert [message["role"] for message in row["messages"]] == ["user", "assistant"] * 2
        assert row["messages"][2]["content"] == "<image>Look."
        *own, shown = (image["bytes"] for image in row["images"])
        assert own == [image["bytes"] for image in record["images"]]
        assert Image.open(io.BytesIO(shown)).tobytes() == environments.POSTER.tobytes()


@pytest.mark.slow
def test_sft_on_a_tool_episode_gets_the_tokens_that_rl_had(generate, train, settings, tmp_path, monkeypatch):
    tokenizer, add_result = AutoTokenizer.from_pretrained(settings[f"{MODEL}.path"]), GroupProgress.add_result
    script = ["Hm.\n" + call("image_zoom_in_tool", bbox_2d=[0, 0, 900, 900]), "It is 7."]

    def scripted(group, index, result):
        """A random model writes no call, so the engine's tokens are replaced."""
        ids = tokenizer.encode(script[len(group.episodes[index].response.turns)] + tokenizer.eos_token)
        return add_result(group, index, replace(result, response=Response.sampled(ids, [0] * len(ids), ids[-1:])))

    monkeypatch.setattr(GroupProgress, "add_result", scripted)
    job = {"data.train_files": samples.write_records(tmp_path / "a.parquet", samples.RECORDS[2:3]), f"{ROLLOUT}.n": 1}
    job |= {"data.train_batch_size": 1, "data.max_prompt_length": 2000, "data.max_response_length": 400}
    job |= {f"{MODEL}.custom_chat_template": "with_tools", "data.prompt_template": "{prompt} Zoom."}
    tools = {f"{TURNS}.tools": "[zoom]", f"{TURNS}.max_tokens_per_turn": 200}
    output = generate(job | tools | {"generate.output": "sft", "generate.min_score": -1})
    (row,) = output.rows
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    validation = {"trainer.val_only": True, "data.val_files": job["data.train_files"]}
    train(job | tools | validation | {"trainer.validation_data_dir": tmp_path / "dump"})
    (sampled,) = read_lines(tmp_path / "dump" / "0.jsonl")
    (taught,) = train(job | {"algorithm": "sft", "data.train_files": output.file}).rollouts()
    assert all(taught[name] == sampled[name] for name in ("prompt_ids", "response_ids", "response_mask"))


def test_rows_that_are_solved_with_other_pictures_are_dropped(generate, tmp_path):
    greedy = {f"{ROLLOUT}.temperature": 0, f"{ROLLOUT}.n": 1, "reward.custom_reward_function.name": "starts_with"}
    pictures = [samples.noise(64, 70, 0)] * 2 + [{"bytes": samples.encoded(Image.new("RGB", (64, 70))), "path": None}]
    records = [samples.record("<image>", [picture]) for picture in pictures] + [samples.record("Why?")]
    greedy |= {
        "data.train_files": samples.write_records(tmp_path / "a.parquet", records),
        f"{ROLLOUT}.ignore_eos": True,
    }
    noisy, _, black, text = (row["responses"][0] for row in generate(greedy).rows)
    assert noisy != black
    # The first needs its picture, any reply solves the second, none the third, and the fourth has no picture.
    for record, answer in zip(records, (f"^{noisy}", "^", "never", f"^{text}"), strict=True):
        record["reward_model"]["ground_truth"] = answer
    greedy["data.train_files"] = samples.write_records(tmp_path / "b.parquet", records)
    output = generate(greedy | {"generate.drop_blind": True})
    assert [(row["pass_rate"], row["blind_pass_rate"]) for row in output.rows] == [(1, 0), (0, 0), (1, None)]
    assert "1 solved without looking" in output.printed


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda texts: str(np.array(texts, dtype=object))])
def test_responses_in_a_csv_cell_as_json_python_and_pandas_write_them(spell):
    texts = ["\\boxed{7}", "It's\n8", "Both ' and \"", "", "Zoë " * 30]
    assert given_responses(SimpleNamespace(columns={"responses": spell(texts)}, where=""), "responses") == texts
