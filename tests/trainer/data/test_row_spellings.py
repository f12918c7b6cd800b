"""One question, as each tool's users write it."""

import json
import math

import pytest

from tests.support.reading import lengths_of, prompts_of, read_rows, write_json_lines
from tests.support.runs import MODEL
from tests.support.samples import noise
from trainer.data.errors import BadRow
from trainer.plan.__main__ import main as plan

CHAT = [{"role": "user", "content": "Q"}]
ASKED = [("user", "Q")]


@pytest.fixture
def read(tmp_path):
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(noise(64, 64)["bytes"])
    return lambda record, **settings: read_rows(write_json_lines(tmp_path / "rows.jsonl", [record]), **settings)[0]


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": turns(("User", "Q"), ("Assistant", "It is 7.")), "solution": "7"}, ASKED),
        ({"prompt": turns((" HUMAN", "Q"), ("GPT", "8"), ("bot", "9")), "answer": "7"}, ASKED),
        ({"messages": turns(("System", "S"), ("USER", "Q"), ("model", None)), "label": "7"}, [("system", "S"), *ASKED]),
        ({"conversations": turns(("human", "Q"), ("gpt", "7"), keys=("from", "value"))}, ASKED),
        ({"messages": turns(("user", "Q"), ("assistant", [{"type": "text", "text": "7"}])), "solution": None}, ASKED),
        (
            {"conversation": [{"human": "P", "assistant": "R"}, {"human": "Q", "assistant": "7"}]},
            [("user", "P"), ("assistant", "R"), *ASKED],
        ),
        ({"instruction": "Add.", "input": "3 4", "output": "7"}, [("user", "Add.\n3 4")]),
        ({"instruction": "Q", "input": "", "output": "7"}, ASKED),
        ({"instruction": "", "input": "Q", "output": "7"}, ASKED),
        ({"query": "Q", "response": "7", "system_prompt": "S"}, [("system", "S"), *ASKED]),
        ({"query": "Q", "history": [["P", "R"]], "response": "7"}, [("user", "P"), ("assistant", "R"), *ASKED]),
        ({"question": "Q", "history": "Asthma", "answer": "7"}, ASKED),
        ({"Question ": "Q", "ANSWER": "7"}, ASKED),
        ({"prompt": json.dumps(CHAT), "reward_model": '{"ground_truth": "7"}'}, ASKED),
        ({"prompt": repr(CHAT), "reward_model": "{'ground_truth': '7', 'style': None}"}, ASKED),
        ({"messages": repr(CHAT), "solution": "7", "image": math.nan, "system": math.nan}, ASKED),
        ({"messages": [json.dumps(CHAT[0])], "solution": "7", "images": [None], "videos": "[]"}, ASKED),
        (
            {"prompt": "[{'content': 'S', 'role': 'system'}\n {'content': 'Q', 'role': 'user'}]", "answer": "7"},
            [("system", "S"), *ASKED],
        ),
        ({"prompt": f"{CHAT} Is this JSON?", "answer": "7"}, [("user", f"{CHAT} Is this JSON?")]),
        ({"prompt": json.dumps(CHAT[0]), "answer": "7"}, ASKED),
        ({"messages": CHAT[0], "solution": "7"}, ASKED),
        ({"prompt": f"{CHAT[0]} Is this JSON?", "answer": "7"}, [("user", f"{CHAT[0]} Is this JSON?")]),
        ({"prompt": '{"from": "Rome", "value": 3}', "answer": "7"}, [("user", '{"from": "Rome", "value": 3}')]),
        ({"prompt": "[3, 4]", "answer": "7", "image": {"bytes": None, "path": None}}, [("user", "[3, 4]")]),
    ],
)
def test_text_rows(read, record, messages):
    row = read(record)
    assert (row.messages, row.answer, row.images, row.warnings) == (messages, "7", [], ())


@pytest.mark.parametrize(
    ("record", "text", "names"),
    [
        ({"query": "Is <img>a.png</img> like <img>b.png</img>?"}, "Is <image> like <image>?", "ab"),
        ({"messages": turns(("user", "<img>a.png</img>Q"))}, "<image>Q", "a"),
        ({"problem": "Q", "image": "a.png"}, "<image>Q", "a"),
        ({"prompt": CHAT, "images": ["b.png", "a.png"]}, "<image><image>Q", "ba"),
        ({"query": "Q<image>", "images": '["a.png", "b.png"]'}, "<image>Q<image>", "ab"),
        ({"problem": "Q<image>", "images": "['a.png']"}, "Q<image>", "a"),
        ({"problem": "Q", "images": "['a.png' 'b.png']"}, "<image><image>Q", "ab"),
        ({"problem": "Q", "Image": '{"path": "a.png"}', "image_path": "a.png"}, "<image>Q", "a"),
        ({"messages": turns(("user", [{"image": "a.png"}, {"text": "Q"}]))}, "<image>Q", "a"),
    ],
)
def test_rows_with_images(read, tmp_path, record, text, names):
    row = read({**record, "answer": "7"})
    assert (row.messages, row.warnings) == ([("user", text)], ())
    assert row.images == [str(tmp_path / f"{name}.png") for name in names]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": turns(("user", "Q"), ("Assistent", "7"))}, "the role 'Assistent'; make it system, user"),
        ({"prompt": turns(("teacher", "Q"))}, "the role 'teacher'"),
        ({"prompt": json.dumps(CHAT)[:-4]}, "starts like a list of messages"),
        ({"query": "<img>gone.png</img>"}, "there is no file gone.png"),
        ({"problem": "<image>Q", "image": math.nan}, "1 <image> placeholders, but the row has 0"),
        ({"problem": "<image>Q", "images": ["a.png", "b.png"]}, "1 <image> placeholders, but the row has 2"),
        ({"problem": "<video>What moves?"}, "1 <video> placeholders, but the row has 0"),
        ({"problem": "In <video> what moves?", "video_path": "a.mp4"}, "set data.video_key=video_path"),
        ({"problem": "Q", "images": "a.png; b.png"}, "write several as"),
        ({"problem": "Q", "answer": []}, "there is no answer"),
        ({"problem": "Q", "answer": {"target": []}}, "there is no answer"),
        ({"problem": " "}, "the prompt is empty"),
        ({"problem": "Q", "notes": nested(100)}, "over the limit of 100 levels"),
        ({"problem": "Q", "extra_info": '{"a":' * 600 + "1" + "}" * 600}, "over the limit of 100 levels"),
        ({"problem": "Q", "reward_model": "[" * 50_000}, "over the limit of 100 levels"),
    ],
)
def test_bad_rows(read, record, reason):
    with pytest.raises(BadRow, match=reason):
        read({"answer": "7", **record})


@pytest.mark.slow
def test_a_row_at_the_nesting_limit_trains(train, tmp_path):
    file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "Q", "answer": "7", "notes": nested(99)}])
    assert len(train({"data.train_files": file, "data.train_batch_size": 1}).rollouts()) == 3


@pytest.mark.parametrize(
    ("prompt", "messages"),
    [
        (CHAT, [("user", "Do Q now")]),
        (json.dumps(CHAT), [("user", "Do Q now")]),
        (turns(("user", "Do Q now")), [("user", "Do Q now")]),
        (
            turns(("system", "S"), ("user", "P"), ("assistant", "R"), ("user", "Q"), ("assistant", "7")),
            [("system", "S"), ("user", "P"), ("assistant", "R"), ("user", "Do Q now")],
        ),
    ],
)
def test_the_template_wraps_the_last_user_message(read, prompt, messages):
    assert read({"messages": prompt, "answer": "7"}, prompt_template="Do {prompt} now").messages == messages


def test_the_system_prompt_is_a_files_text_or_the_sentence(read, tmp_path):
    (tmp_path / "system.md").write_text("# Rules\nBe brief.\n")
    for setting, text in ((str(tmp_path / "system.md"), "# Rules\nBe brief."), ("Obey notes.txt", "Obey notes.txt")):
        assert read({"problem": "Q", "answer": "7"}, system_prompt=setting).messages[0] == ("system", text)


@pytest.mark.parametrize("family", ["tiny_qwen3vl", "tiny_smolvlm"])
def test_a_mention_of_a_tag_stays_text(check, checkpoint, tmp_path, family):
    texts = ["What does <video> do?", "<video> is which tag?", "Is `<image>` valid?", "Fix <video>a</video>"]
    rows = [{"problem": text, "answer": "7"} for text in texts]
    (tmp_path / "a.png").write_bytes(noise(64, 64)["bytes"])
    rows[0]["image"] = "a.png"
    job = check(write_json_lines(tmp_path / "rows.jsonl", rows), {f"{MODEL}.path": checkpoint(family)})
    prompts = prompts_of(job)
    assert all(text in job.encoder.decode(item.token_ids.tolist()) for text, item in zip(texts, prompts, strict=True))
    assert [bool(prompt.image_mask.any()) for prompt in prompts] == [True, False, False, False]
    assert lengths_of(job) == list(map(len, prompts))


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"image_path": "a.png"}, "Set data.image_key=image_path"),
        ({"image_1": {"path": "a"}, "image_2": None}, "Set data.image_key=image_1"),
        ({"image": "a.png", "image_2": "b.png"}, "The column image_2 seems to hold images"),
        ({"xray": ["scans/1.JPG"]}, "Set data.image_key=xray"),
        ({"img": "aGk="}, "Set data.image_key=img"),
        ({"clip": "a.mp4"}, "Set data.video_key=clip"),
        ({"extra_info": {"image_path": "a.png"}}, "extra_info.image_path seems to hold images"),
        ({"extra_info": {"image_path": "a.png"}, "image": "a.png"}, None),
        ({"Tools ": [{"name": "zoom"}]}, "The column tools has no effect"),
        ({"agent_name": "tool_agent"}, "The column agent_name has no effect"),
        ({"tools": '[{"name": "zoom"}]'}, "The column tools has no effect"),
        ({"extra_info": {"tools_kwargs": {"zoom": {}}}}, "The column tools_kwargs has no effect"),
        ({"choices": ["cat", "dog"], "answer": 1}, "does not see the column choices"),
        ({"options": "['cat', 'dog']", "answer": "B"}, "does not see the column options"),
        ({"options": ["a cat", "a dog"], "answer": "B", "problem": "Q (A) cat (B) dog"}, None),
        ({"choices": ["6", "7"]}, None),
        ({"audios": ["a.wav"]}, "gets no audio"),
        ({"image_id": "17", "topic": "maps", "agent_name": "single_turn_agent", "tools": [], "answer": "a.png"}, None),
    ],
)
def test_columns_that_the_model_does_not_get_are_named(read, columns, warning):
    warnings = read({"problem": "Q", "answer": "7", **columns}).warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


@pytest.mark.slow
def test_the_run_and_the_plan_count_the_rows_with_images(train, checkpoint, read, tmp_path, capsys, caplog):
    rows = [{"problem": "Q", "answer": "7", name: "a.png"} for name in ("image", "image_path", "image_path")]
    file = write_json_lines(tmp_path / "rows.jsonl", rows)
    train({"data.train_files": f"{file}#6"})
    assert "6 training and 0 validation rows (2 with images)" in capsys.readouterr().out.splitlines()[0]
    assert caplog.text.count("The column image_path seems to hold images") == 1
    assert f"Rows like this: 2. The first is {file}, row 1." in caplog.text
    assert plan([f"data.train_files={file}", f"{MODEL}.path={checkpoint()}", "data.train_batch_size=1"]) == 0
    assert "  1 with images." in capsys.readouterr().out
