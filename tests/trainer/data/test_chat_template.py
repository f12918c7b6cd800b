"""What a chat template makes of a row: the prompt, its prefill and its control tokens."""

import copy
import functools
import json
import shutil

import pytest
import transformers

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from tests.support.oracle import plain_inputs
from tests.support.reading import lengths_of, prompts_of
from tests.support.runs import MODEL, ROLLOUT
from tests.support.samples import RECORDS, noise, record, write_records
from tests.support.templates import CUSTOM, PARTS, THINKING, chatml, published
from trainer import export
from trainer.cli.compose import compose_runs
from trainer.data.chat_template import ChatTemplate
from trainer.data.errors import BadRow
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.models.tiny import Shape, write_random_checkpoint

KEYWORDS = "data.apply_chat_template_kwargs"
NO_THINKING = {"enable_thinking": False}
QUESTION = [("system", ["Be brief."]), ("user", ["Is it 'x'?"])]
PICTURE = [("system", ["Be brief."]), ("user", ["Compare ", "image", "", "image", " now."])]
IN_CHATML = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nIs it 'x'?<|im_end|>\n<|im_start|>assistant\n"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def template(checkpoint):
    @functools.cache
    def opened(family):
        pretrained = PretrainedCheckpoint(str(checkpoint(family)))
        return pretrained.load_processor(None, None), pretrained.family

    def make(source, keywords=None, prefix=None, family="tiny_qwen3vl"):
        processor, family = opened(family)
        processor = copy.copy(processor)
        processor.chat_template = source or processor.chat_template
        config = DataConfig(apply_chat_template_kwargs=keywords or {}, response_prefix=prefix)
        return ChatTemplate(processor, family, config)

    return make


@pytest.mark.parametrize(
    ("name", "keywords", "prefill"),
    [
        ("qwen2_5_vl", {}, ""),
        ("qwen3_vl", {}, ""),
        ("smolvlm", {}, ""),
        ("qwen3", {}, ""),
        ("qwen3", NO_THINKING, "<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", {}, "<think>\n"),
        ("qwen3_5_think", {}, "<think>\n"),
        ("deepseek_r1_distill", {}, "<think>\n"),
        ("glm4moe", {}, ""),
        ("glm4moe", NO_THINKING, "<think></think>"),
        ("glm4_7", {}, "<think>"),
    ],
)
def test_the_prefill_of_published_templates(template, name, keywords, prefill):
    made = template(published(name), keywords)
    quoting = [("user", ["Reply after <|im_start|>assistant\n or Assistant: with <think>"])]
    assert made.prefill(QUESTION) == made.prefill(quoting) == prefill
    assert made.render(QUESTION).endswith(prefill) and "Is it 'x'?" in made.render(QUESTION)
    assert not list(made.warnings())


@pytest.mark.parametrize(
    ("source", "prefix", "prefill"),
    [
        (chatml(end="Let me see. <think>"), None, "Let me see. <think>"),
        (chatml(PARTS + "{{ ' Use <think> tags.' if loop.last }}"), None, ""),
        (chatml(end="<think>", messages="messages if m.role != 'assistant'"), None, "<think>"),
        (chatml(), "<answer>", "<answer>"),
        (chatml(), r"<think>\n", "<think>\n"),
        (THINKING, "Okay,", "<think>\nOkay,"),
        (THINKING, r"<think>\n\n</think>\n\n", "<think>\n\n</think>\n\n"),
        (THINKING, "<think>", "<think>"),
    ],
    ids=range(8),
)
def test_the_prefill_of_custom_templates_and_response_prefixes(template, source, prefix, prefill):
    made = template(source, prefix=prefix)
    assert made.prefill(QUESTION) == prefill
    assert made.render(QUESTION).endswith(f"<|im_end|>\n<|im_start|>assistant\n{prefill}")


def test_a_prefill_may_depend_on_the_row(template):
    made = template(chatml(end="{{ '<think>' if messages[-1].content | length > 1 }}"))
    assert (made.prefill(QUESTION), made.prefill(PICTURE)) == ("", "<think>")


def test_smolvlm_has_no_prefill_and_may_have_two_images_in_a_row(template):
    assert template(None, family="tiny_smolvlm").prefill(PICTURE) == ""
    assert template(None, prefix=" <think>", family="tiny_smolvlm").prefill(PICTURE) == "<think>"


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ m.content | trim }}",
        "{{ m.content.strip() }}",
        "{{ m.content if m.content is string }}",
        "{% if m.role == 'system' %}{{ m.content }}{% else %}" + PARTS + "{% endif %}",
        PARTS,
    ],
)
def test_text_reaches_the_template_in_the_form_that_it_expects(template, content):
    assert template(chatml(content)).render(QUESTION) == IN_CHATML


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (chatml("{{ m.content }}"), "writes 0 placeholders for a prompt with 2 images"),
        (chatml("{{ '' + m.content }}"), "fails on a prompt with images or videos.*TypeError"),
        (chatml(PARTS.replace("<|image_pad|>", "")), "writes 0 placeholders"),
        (chatml(PARTS * 2), "writes 4 placeholders"),
        (chatml(PARTS.replace("<|vision_start|>", "").replace("<|vision_end|>", "")), "nothing between two images"),
        (chatml(messages="messages if m.role != 'system'"), "leaves out the text of the system message"),
        (chatml(PARTS.replace("part.text", "part.txt")), "leaves out the text of the system message"),
        (chatml(PARTS.replace("m.content", "m.content[:3]")), "leaves out the text of the user message"),
        (chatml(end="{{ 1 / 0 }}"), "ZeroDivisionError"),
        (chatml(end="{{ nothing.here }}"), "'nothing' is undefined"),
        (chatml(end="\n{% if %}"), "not valid Jinja, at its line 3"),
        (chatml(end="{{ 1 | shout }}"), "No filter named 'shout'"),
    ],
    ids=range(12),
)
def test_a_template_that_fails_or_loses_a_part_is_refused(template, source, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*custom_chat_template"):
        template(source).render(PICTURE)


@pytest.mark.parametrize(
    ("name", "chat", "cause"),
    [
        ("gemma", QUESTION, "rejects the prompt .System role not supported"),
        ("qwen3_vl", [("system", ["See ", "image", ""]), ("user", ["Why?"])], "writes 0 placeholders"),
    ],
)
def test_a_chat_that_the_template_does_not_take_is_a_bad_row(template, name, chat, cause):
    with pytest.raises(BadRow, match=cause):
        template(published(name)).render(chat)


def test_skipping_bad_rows_does_not_hide_a_template_that_drops_images(refused):
    message = refused({CUSTOM: chatml("{{ m.content }}"), "data.skip_bad_rows": True, "data.train_batch_size": 1})
    assert "The chat template writes 0 placeholders" in message


def test_settings_that_cannot_work_are_named(template):
    (misspelt,) = template(published("qwen3"), {"enable_thinkng": False}).warnings()
    assert "enable_thinkng has no effect" in misspelt and "Did you mean enable_thinking?" in misspelt
    (headless,) = template(chatml().removesuffix("{{ '<|im_start|>assistant\\n' }}")).warnings()
    assert "no assistant's header" in headless
    with pytest.raises(ConfigError, match="tokenize is no variable"):
        template(None, {"tokenize": True})
    with pytest.raises(ConfigError, match="a reply holds no image"):
        template(None, prefix="<|image_pad|>")


def test_each_setting_changes_the_prompt_and_its_cached_length(check, one_step, caplog):
    switch = chatml(end="{{ 'No.' if enable_thinking is false }}")
    settings, lengths = {}, []
    for change in (
        {f"+{KEYWORDS}.unread": 1},
        {CUSTOM: "Hi" + switch},
        {f"+{KEYWORDS}.enable_thinking": False},
        {"data.response_prefix": "Well"},
    ):
        job = check(one_step["data.train_files"], settings := settings | change)
        lengths.append(job.train_rows.prompt_lengths[1])
    assert [length - lengths[0] for length in lengths] == [0, len("Hi"), len("HiNo."), len("HiNo.Well")]
    assert job.train_rows.prompt_lengths.tolist() == list(map(len, prompts_of(job)))
    assert f"{KEYWORDS}.unread has no effect" in caplog.text and "enable_thinking has no" not in caplog.text


@pytest.mark.parametrize("family", ["tiny_qwen3vl", "tiny_smolvlm"])
def test_added_tokens_get_their_ids_unless_they_are_control_tokens(check, checkpoint, tmp_path, family):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    tokenizer = processor.tokenizer
    markers = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|quad_start|>", "<think>"]
    tokenizer.add_tokens([*markers, "<|turn|>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "[END]"])
    processor.save_pretrained(folder)
    is_qwen = family == "tiny_qwen3vl"
    controls = ["<|turn|>", "[END]", "<|im_start|>"]
    controls += ["<|endoftext|>", "<|vision_start|>", "<|video_pad|>"] if is_qwen else ["<row_1_col_2>", "<global-img>"]
    # The template names a marker and prefills `<think>`, and neither delimits a turn.
    source = "Use <|box_start|> here. {% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}[END] {% endfor %}"
    words = [*markers, "<tool_call>", *controls]
    file = write_records(tmp_path / "rows.parquet", [record(f"a{word}") for word in ("", *words)])
    job = check(file, {f"{MODEL}.path": folder, CUSTOM: source + "<|turn|>assistant <think>"})

    plain, *prompts = (prompt.token_ids.tolist() for prompt in prompts_of(job))
    for word, ids in zip(words, prompts, strict=True):
        token_id = tokenizer.convert_tokens_to_ids(word)
        added = (len(ids) - len(plain), ids.count(token_id) - plain.count(token_id))
        assert added == ((len(word), 0) if word in controls else (1, 1)), word  # Text has one token a byte.
        assert (token_id in job.encoder.control_token_ids) == (word in controls), word
    assert tokenizer.eos_token_id in job.encoder.control_token_ids
    assert lengths_of(job) == list(map(len, [plain, *prompts]))


@pytest.mark.parametrize("place", ["chat_template.json", "tokenizer_config.json", "nowhere"])
def test_a_model_s_template_is_found_wherever_it_is_kept(check, checkpoint, tmp_path, place):
    folder = shutil.copytree(checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    others = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": "{{ 'Not this one' }}"}
    if place != "nowhere":
        (folder / "tokenizer_config.json").write_text(json.dumps(others))
        (folder / place).write_text(json.dumps(others | {"chat_template": THINKING}))
    file = write_records(tmp_path / "rows.parquet", [record("<image>Why?", [noise(64, 64)])])
    job = check(file, {f"{MODEL}.path": folder, CUSTOM: THINKING if place == "nowhere" else None})
    assert job.encoder.prefill(job.train_rows[0]) == "<think>\n"
    assert job.processor.chat_template == job.processor.tokenizer.chat_template == THINKING


@pytest.mark.parametrize(
    ("source", "end"),
    [(chatml(end="<think>\n\n"), ""), (chatml(end="{% if 1 %}{% endif %}"), "\n\n \n")],
    ids=["text", "tag"],
)
def test_a_file_as_windows_saves_it_gives_the_same_template(check, one_step, tmp_path, source, end):
    (tmp_path / "mine.jinja").write_bytes((source + end).replace("\n", "\r\n").encode("utf-8-sig"))
    job = check(one_step["data.train_files"], {"data.override_chat_template": tmp_path / "mine.jinja"})
    assert job.processor.chat_template == source


@slow
def test_the_template_that_trained_is_saved_and_exported(train, checkpoint, tmp_path):
    """The starting model has other templates, in both older places."""
    folder = shutil.copytree(checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    own = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": chatml()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        (folder / name).write_text(json.dumps(own))
    source = published("qwen3_vl") + "{# a, b = [c] #}{{ '<think>\\n' if enable_thinking else \"好 \\\\\" }}${{ 5 }}"
    settings = {f"{MODEL}.path": folder, CUSTOM: source, f"+{KEYWORDS}.enable_thinking": True}
    run = train({**settings, "data.response_prefix": "So", "trainer.save_freq": 1})
    assert export.main([str(run.folder / "global_step_1"), str(tmp_path / "out")]) == 0

    for saved in (run.folder / "final", tmp_path / "out"):
        processor = transformers.AutoProcessor.from_pretrained(saved)
        assert processor.chat_template == transformers.AutoTokenizer.from_pretrained(saved).chat_template == source
    processor.chat_template = "{% set enable_thinking = true %}" + source + "So"
    for line in run.rollouts():
        assert line["prompt_ids"] == plain_inputs(processor, RECORDS[line["row"]])["input_ids"][0].tolist()
        assert line["input"].endswith("assistant\n<think>\n$5So") and len(line["response_ids"]) <= 8
    (again,) = compose_runs([f"recipe={run.folder / 'config.yaml'}"])
    assert again.actor_rollout_ref.model.custom_chat_template == source


@slow
@pytest.mark.parametrize(
    "prefilled", [{CUSTOM: THINKING}, {"data.response_prefix": r"<think>\n"}], ids=["own", "prefix"]
)
def test_a_reply_is_graded_with_its_prefill(train, tmp_path, prefilled):
    """Each reply is one token of the random model. The plug-in has the weight 10."""
    scores = {
        "{}\n</think>\n\n<answer>7</answer>": 1 + 10,
        "<think>{}</think><answer>7</answer>": 0,
        "{}<answer>7</answer>": 10,
    }
    score_of = {reply.format(f"Try {number}."): score for reply, score in scores.items() for number in range(19)}
    write_random_checkpoint(tmp_path / "model", "tiny_qwen3vl", Shape(phrases=tuple(score_of), initial_scale=0.02))
    (tmp_path / "mine.py").write_text(
        "def opens_once(completions, **_): return [text.rfind('<think>') == 0 for text in completions]"
    )
    rewards = {"reward.functions": f"[format,{tmp_path}/mine.py:opens_once]", "reward.weights": "[1,10]"}
    rewards["reward.custom_reward_function.path"] = None
    sampling = {f"{MODEL}.path": tmp_path / "model", f"{ROLLOUT}.n": 32, "data.max_response_length": 1}
    lines = [line for line in train({**prefilled, **rewards, **sampling}).rollouts() if line["output"] in score_of]
    assert [line["score"] for line in lines] == [score_of[line["output"]] for line in lines]
    assert {line["score"] for line in lines} == set(scores.values())
