import base64
import json
import shlex

import pytest
from PIL import Image

from conf.errors import ConfigError
from tests.support.reading import group, prompts_of, rows_of, write_json_lines
from tests.support.runs import MODEL, code_blocks, read_lines, run_inline
from tests.support.samples import GEOMETRY, encoded, needs_geometry, noise, record, write_records

INSTRUCTION = " Answer in \\boxed{}."


ANSWERS = ("80", "9", "120", "5 \\sqrt { 3 }", "\\frac { 2 \\sqrt { 2 } } { 5 }")  # Spelt as Geometry3K spells them.


def real_problems():
    lines = read_lines(GEOMETRY / "problems.jsonl")
    return [(line["problem"], line["answer"], (GEOMETRY / line["images"][0]).read_bytes()) for line in lines]


def generated_problems():
    """Like Geometry3K's, their images have an alpha channel."""
    images = (Image.new("RGBA", (90 + 30 * number, 70), (40 * number, 0, 0, 200)) for number in range(len(ANSWERS)))
    return [("<image>Find $x$.", answer, encoded(image)) for answer, image in zip(ANSWERS, images, strict=True)]


def in_four_formats(folder, problems):
    verl, easyr1, slime, swift = [], [], [], []
    for number, (text, answer, content) in enumerate(problems):
        name = f"{number}.png"
        (folder / name).write_bytes(content)
        embedded = [{"bytes": content, "path": None}]
        verl.append(record(text + INSTRUCTION, embedded, answer))
        easyr1.append({"problem": text, "answer": answer, "images": embedded})
        uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        slime.append({"problem": text + INSTRUCTION, "answer": answer, "images": [uri]})
        chat = [{"from": "human", "value": text.removeprefix("<image>") + INSTRUCTION}, {"from": "gpt", "value": "?"}]
        swift.append({"conversations": chat, "images": name, "solution": answer})
    (folder / "swift.json").write_text(json.dumps(swift, indent=2))
    parquet = {"verl": verl, "easyr1": easyr1, "slime": slime}
    return [*(write_records(folder / f"{name}.parquet", rows) for name, rows in parquet.items()), folder / "swift.json"]


@pytest.mark.slow
@pytest.mark.parametrize("source", [generated_problems, pytest.param(real_problems, marks=needs_geometry)])
def test_four_formats_in_one_run_give_identical_prompts_and_rewards(check, pool, tmp_path, source):
    problems = source()
    files = ",".join(map(str, in_four_formats(tmp_path, problems)))
    job = check(f"[{files}]", {"data.prompt_template": "{prompt}" + INSTRUCTION})
    prompts = [(prompt.token_ids.tolist(), [image.key for image in prompt.images]) for prompt in prompts_of(job)]
    assert prompts == prompts[: len(problems)] * 4
    responses = [f"<think></think>\\boxed{{{answer}}}" for _, answer, _ in problems] * 4
    groups = [
        group([text, "\\boxed{0}"], row.answer) for text, row in zip(responses, rows_of(job.train_rows), strict=True)
    ]
    assert pool({}).scores(*groups) == [1, 0] * 4 * len(problems)


def test_answers_in_their_usual_spellings(pool):
    spellings = {
        "5 \\sqrt { 3 }": (
            ["5\\sqrt{3}", "5\\sqrt3", "\\sqrt{75}", "y = 5 \\cdot \\sqrt{3}"],
            ["5\\sqrt{2}", "8.66", "53"],
        ),
        "\\frac { 2 \\sqrt { 2 } } { 5 }": (
            ["\\frac{2\\sqrt{2}}{5}", "\\dfrac{2\\sqrt2}{5}", "2\\sqrt{2}/5", "\\sin x = \\frac{\\sqrt{8}}{5}"],
            ["\\frac{2\\sqrt{3}}{5}", "\\frac{5}{2\\sqrt{2}}", "0.57"],
        ),
    }
    started = pool({"reward": "math"})
    for answer in ANSWERS:
        if answer.isdigit():
            forms = ("N", " N ", "N.0", "x = N", "N^\\circ", "N^{\\circ}", "N°", "N \\text{ cm}", "\\text{N}", "$N$")
            wrong = [str(int(answer) + 1), f"-{answer}", f"{answer}.1", f"{answer}0"]
            spellings[answer] = ([form.replace("N", answer) for form in forms], wrong)
        right, wrong = spellings[answer]
        scores = started.scores(group([f"\\boxed{{{text}}}" for text in right + wrong], answer))
        assert dict(zip(right + wrong, scores, strict=True)) == {**dict.fromkeys(right, 1), **dict.fromkeys(wrong, 0)}


CLEAN = [
    {"problem": "三角形の角は?\u2028उत्तर", "answer": "180"},
    {"problem": "When?", "answer": "2020-01-01"},
    {"problem": "Half?", "answer": "0.5"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in CLEAN]
SAVED = {
    "bom.jsonl": "\ufeff" + "\n".join(LINES),
    "crlf.jsonl": "\r\n".join(LINES) + "\r\n",
    "blank.jsonl": "\n" + "\n \n\n".join(LINES) + "\n\n",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "escaped.jsonl": "\n".join(map(json.dumps, CLEAN)),
    "numbers.jsonl": "\n".join(LINES).replace('"180"', "180").replace('"0.5"', "0.5"),
    "lines.json": "\n".join(LINES),
    "ARRAY [1].JSON": "\ufeff\r\n"
    + json.dumps(CLEAN, ensure_ascii=False, indent=1).replace("\n", "\r\n").replace('"180"', "180"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_json_as_people_save_it(check, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    rows = rows_of(check(tmp_path / name).train_rows)
    assert [(row.number, row.messages, row.answer) for row in rows] == [
        (number, [("user", row["problem"])], row["answer"]) for number, row in enumerate(CLEAN)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("latin.jsonl", '{"problem": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        ("cut.jsonl", f"{LINES[1]}\n\n{LINES[2][:-3]}".encode(), "row 1: line 3 is not valid JSON"),
        ("cut.json", f"[{LINES[1]},\n{LINES[2]}".encode(), "line 2"),
        ("two.json", f"[{LINES[1]}][{LINES[2]}]".encode(), "Extra data"),
        ("empty.jsonl", b"\n", "has no rows"),
        ("list.jsonl", b'{"problem": "a", "answer": 1}\n[1]', "line 2 is not a JSON object"),
        ("other.jsonl", b'{"text": "a"}', "set data.prompt_key to one of the columns text"),
        ("emoji.jsonl", b'{"problem": "\\ud83d", "answer": 1}', "surrogate"),
        (
            "long.jsonl",
            b'{"problem": "%s", "answer": 1}' % (b"a" * 1_000_001),
            "over the limit of 1,000,000 characters",
        ),
        ("rows.xlsx", b"PK", "ends in .parquet, .json, .jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read_name_the_cause(check, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=expected):
        check(tmp_path / name)


def test_an_edited_file_is_read_again(check, tmp_path):
    for answer in (1, 2):
        file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "a", "answer": answer}])
        assert check(file).train_rows[0].answer == answer


def test_a_data_set_with_splits(check, tmp_path):
    """A folder laid out as on the hub goes through the same call as a hub id."""
    (tmp_path / "set/data").mkdir(parents=True)
    for split, rows in (("train", 3), ("test", 2)):
        write_records(tmp_path / f"set/data/{split}-00000-of-00001.parquet", [{"problem": split, "answer": "1"}] * rows)
    job = check(tmp_path / "set", {"data.val_files": f"{tmp_path}/set@test"})
    assert (len(job.train_rows), len(job.val_rows), job.val_rows[0].set_name) == (3, 2, "set")
    with pytest.raises(ConfigError, match="Cannot load the split dev"):
        check(f"{tmp_path}/set@dev")


def test_counts_and_the_validation_share(check, tmp_path):
    file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "a", "answer": row} for row in range(10)])

    def answers(rows):
        return [row.answer for row in rows_of(rows)]

    assert len(set(answers(check(f"{file}#4").train_rows))) == 4
    job = check(f"{file}#19", {"data.val_ratio": 0.2, "trainer.seed": 7})
    train, val = answers(job.train_rows), answers(job.val_rows)
    assert sorted(map(train.count, set(train))) == [2] * 5 + [3] * 3
    assert sorted({*train}) == sorted({*range(10)} - {*val})
    assert val == answers(check(file, {"data.val_ratio": 0.2}).val_rows)


def test_a_repeated_row_gets_new_responses(train, tmp_path):
    lines = train({"data.train_files": f"{write_json_lines(tmp_path / 'one.jsonl', CLEAN[:1])}#4"}).rollouts()
    assert {line["row"] for line in lines} == {0}
    assert len({str(line["response_ids"]) for line in lines[::3]}) == 4


def test_system_prompt_template_and_other_columns(check, tmp_path):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": [{"type": "text", "text": "Chat {x}"}]}]
    rows = [{"q": "Plain {x}", "gold": {"value": "1"}, "level": 3}, {"q": own, "gold": {"value": "2"}}]
    (tmp_path / "system.txt").write_bytes("\ufeffBe brief.\r\n".encode())
    keys = {"data.prompt_key": "q", "data.answer_key": "gold.value", "data.prompt_template": "Q: {prompt} {y}"}
    job = check(
        write_json_lines(tmp_path / "rows.jsonl", rows), {**keys, "data.system_prompt": tmp_path / "system.txt"}
    )
    plain, chat = rows_of(job.train_rows)
    assert plain.messages == [("system", "Be brief."), ("user", "Q: Plain {x} {y}")]
    assert chat.messages == [("system", "Own."), ("user", "Q: Chat {x} {y}")]
    assert (plain.answer, plain.extra_info["level"], plain.data_source) == ("1", 3, "rows")


def test_rows_without_answers_when_none_is_needed(check, tmp_path):
    file = write_json_lines(tmp_path / "rows.jsonl", [{"problem": "a"}])
    assert check(file, {"data.require_answer": False}).train_rows[0].answer is None


@pytest.mark.parametrize(
    ("family", "box", "point"),
    [("tiny_qwen3vl", [100, 500, 500, 1000], [500, 250]), ("tiny_qwen25vl", [20, 56, 98, 112], [98, 28])],
)
def test_boxes_are_scaled_for_the_family(check, checkpoint, tmp_path, family, box, point):
    """Qwen2.5-VL sees this 200 x 100 image at 196 x 112."""
    (tmp_path / "a.png").write_bytes(noise(200, 100)["bytes"])
    row = {"messages": [{"role": "user", "content": "Find <ref-object>."}], "images": ["a.png"], "solution": "<bbox>"}
    rows = [
        {**row, "objects": {"ref": ["the cat"], "bbox": [[20, 50, 100, 100]]}},
        {**row, "objects": {"ref": ["it"], "bbox": [[0.5, 0.25]], "bbox_type": "norm1"}},
        {**row, "objects": {"ref": ["it"]}},
    ]
    settings = {f"{MODEL}.path": checkpoint(family), "data.skip_bad_rows": True}
    real, relative = rows_of(check(write_json_lines(tmp_path / "rows.jsonl", rows), settings).train_rows)
    assert (real.messages, real.answer, relative.answer) == ([("user", "<image>Find the cat.")], str(box), str(point))


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").write_text(code_blocks("data.md", "json")[0])
    (tmp_path / "triangle.png").write_bytes(noise(80, 60)["bytes"])
    words = shlex.split(code_blocks("data.md", "bash")[0].replace("\\\n", ""))
    run = run_inline(tmp_path / "run", dict(word.split("=", 1) for word in words if "=" in word))
    assert run.status == 0
    assert {line["gts"] for line in run.rollouts()} == {"60", "7"}


def test_a_row_over_the_size_limit(check, tmp_path):
    huge = record("<image>", [{"bytes": bytes(65 * 2**20), "path": None}])
    with pytest.raises(ConfigError, match="row 1: it is over the limit of 64 MiB"):
        check(write_records(tmp_path / "rows.parquet", [record("Hi"), huge]))


def test_files_of_one_name_are_two_sets_and_ms_swifts_other_spellings(check, tmp_path):
    row = {"messages": json.dumps([{"role": "user", "content": "Hi"}]), "system": "Be brief.", "solution": "1"}
    for folder in "ab":
        (tmp_path / folder).mkdir()
        file = write_json_lines(tmp_path / folder / "test.jsonl", [row])
    rows = rows_of(check(file, {"data.val_files": f"[{tmp_path}/a/test.jsonl,{file}]"}).val_rows)
    assert [row.set_name for row in rows] == ["a_test.jsonl", "b_test.jsonl"]
    assert rows[0].messages == [("system", "Be brief."), ("user", "Hi")]
