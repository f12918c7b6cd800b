"""The tokens and the loss mask that SFT makes of each framework's rows."""

import itertools
import json

import pytest
from PIL import Image

from conf.errors import ConfigError
from conf.frozen import with_values
from conf.schema import Config
from tests.support.reading import rows_of, write_json_lines
from tests.support.samples import noise, write_records
from tests.support.sft import chat
from tests.support.templates import CUSTOM, published
from trainer.data.agents import Agents
from trainer.data.chat_template import set_chat_template
from trainer.data.dataset import Dataset
from trainer.data.prompts import PromptEncoder
from trainer.data.sampler import RowSampler
from trainer.data.selection import open_selections
from trainer.plan.sft import demonstration_encoder, supervised_rows
from workers.environments.parsers import parse_calls
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.object_ref import LocalRef

END, HEADER = "<|im_end|>", "<|im_start|>assistant\n"
ZOOM = {"type": "function", "function": {"name": "zoom", "parameters": {"properties": {"box": {"type": "array"}}}}}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds."}}
CALL = {"name": "zoom", "arguments": {"box": [1, 2]}}
WRITTEN_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"


def said(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


class Reading:
    """A file's rows as SFT encodes them."""

    def __init__(self, pretrained, processor, config, agents):
        self.config, self.processor = config, processor
        self.encoder = demonstration_encoder(config, processor, pretrained, agents)
        self.rows, self.val_rows = supervised_rows(
            config, self.encoder, *open_selections(config.data, with_training=True)
        )
        self.items = [self.encoder.encode(row, LocalRef) for row in rows_of(self.rows)]
        assert [len(item) + len(item.response) for item in self.items] == self.rows.prompt_lengths.tolist()

    def prompt(self, row=0):
        return self.encoder.decode(self.items[row].token_ids.tolist(), keep_special=True)

    def runs(self, row=0, has_loss=True):
        response = self.items[row].response
        runs = itertools.groupby(zip(response.loss_mask, response.token_ids, strict=True), lambda pair: pair[0])
        return [self.encoder.decode([own for _, own in run], True) for mask, run in runs if mask == has_loss]


@pytest.fixture
def read(checkpoint, tmp_path):
    Image.new("RGB", (96, 64)).save(tmp_path / "a.png")
    numbers = itertools.count()

    def reading(records, template=None, changes=None, family="tiny_qwen3vl", as_parquet=False, agents=None):
        file = tmp_path / f"{next(numbers)}.{'parquet' if as_parquet else 'jsonl'}"
        (write_records if as_parquet else write_json_lines)(file, records)
        files = {"data.train_files": [str(file)], "data.val_files": [], "data.max_length": 3000}
        config = with_values(Config(), files | (changes or {}))
        pretrained = PretrainedCheckpoint(str(checkpoint(family)))
        processor = pretrained.load_processor(None, None)
        processor.chat_template = published(template) if template else processor.chat_template
        set_chat_template(processor, config.actor_rollout_ref.model)
        return Reading(pretrained, processor, config, agents)

    return reading


def test_single_turn_rows_of_each_framework(read):
    records = [
        chat("Q", "A"),
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"query": "Q", "response": "A"},
        {"instruction": "Q", "output": "A"},
        {"prompt": [said("user", "Q")], "completion": [said("assistant", "A")]},
        {"prompt": "Another", "messages": json.dumps(chat("Q", "A")["messages"])},
        chat("Q", [{"type": "text", "text": f"A{END}\n"}]),
    ]
    reading = read(records)
    assert {(reading.prompt(row), *reading.runs(row)) for row in range(7)} == {
        (f"<|im_start|>user\nQ{END}\n{HEADER}", f"A{END}")
    }
    named = read([{"info": {"q": "Q", "a": 12}}], None, {"data.prompt_key": "info.q", "data.response_key": "info.a"})
    assert (named.prompt(), named.runs()) == (reading.prompt(), [f"12{END}"])


def test_the_prompt_is_the_one_that_rl_builds_for_the_row(read):
    changes = {
        "data.system_prompt": "Be brief.",
        "data.prompt_template": "{prompt} Think.",
        "data.response_prefix": "So",
    }
    agents = Agents(schemas=(ZOOM,))
    reading = read([chat("Q", "So A", images=["a.png"], tools=[ADD])], "qwen3_vl", changes, agents=agents)
    data = reading.config.data
    encoder = PromptEncoder(reading.processor, reading.encoder.family, data, agents)
    data = with_values(data, {"max_prompt_length": 3000})
    prompt = encoder.encode(Dataset(open_selections(data, True)[0], data, encoder)[0], LocalRef)
    assert prompt.token_ids.tolist() == reading.items[0].token_ids.tolist() and "zoom" in reading.prompt()
    assert reading.runs() == [f" A{END}"]


def test_verls_and_ms_swifts_tool_calls_give_the_templates_own_text(read):
    rest = [said("tool", "<image>Here."), said("assistant", "7")]
    calls = [{"type": "function", "function": own} for own in (CALL, {"name": "add", "arguments": {"n": 1}})]
    verl = [said("user", "Q", tool_calls=None), said("assistant", "Look.", tool_calls=calls[:1]), *rest]
    other = [said("user", "Q"), said("assistant", tool_calls=calls[1:])]
    # In one Parquet column, each call and each tool gains the other's fields, as nulls.
    records = [{"messages": verl, "tools": [ZOOM], "images": [noise(96, 64)]}, {"messages": other, "tools": [ADD]}]
    from_verl = read(records, "qwen3_vl", as_parquet=True)
    swift = [said("user", "Q"), said("assistant", "Look."), said("tool_call", json.dumps(CALL))]
    swift += [said("tool_response", "<image>Here."), rest[1]]
    from_swift = read([{"messages": swift, "tools": json.dumps([ZOOM]), "images": ["a.png"]}], "qwen3_vl")
    verl[2] = said("tool", [{"type": "image"}, {"type": "text", "text": "Here."}])
    whole = from_verl.processor.apply_chat_template(verl, tools=[ZOOM]).replace("<|image_pad|>", "<|image_pad|>" * 6)
    for reading in (from_verl, from_swift):
        assert reading.runs() == [f"Look.\n{WRITTEN_CALL}{END}", f"7{END}"]
        first, second = reading.runs()
        assert reading.prompt() + first + reading.runs(has_loss=False)[0] + second + "\n" == whole
        assert (len(reading.items[0].images), len(reading.items[0].response.images.inputs)) == (0, 1)
    assert from_verl.runs(1) == [f'<tool_call>\n{{"name": "add", "arguments": {{"n": 1}}}}\n</tool_call>{END}']


@pytest.mark.parametrize(
    ("family", "template", "changes", "form"),
    [
        ("tiny_qwen3vl", "qwen3_5_think", {}, "qwen3_coder"),
        ("tiny_smolvlm", "smolvlm", {CUSTOM: "with_tools"}, "hermes"),
    ],
)
def test_rl_can_parse_the_calls_that_are_taught(read, family, template, changes, form):
    call = {"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    messages = [
        said("user", "Q"),
        said("assistant", tool_calls=[call, call]),
        said("tool", "<image>"),
        said("assistant", "7"),
    ]
    reading = read([{"messages": messages, "tools": [ZOOM], "images": ["a.png"]}], template, changes, family)
    assert parse_calls(reading.runs()[0], form, [ZOOM]) == [tuple(CALL.values())] * 2


def test_which_turns_have_loss(read):
    def turns(*fields):
        pairs = ((said("user", "Q"), said("assistant", str(index), **own)) for index, own in enumerate(fields))
        return {"messages": list(itertools.chain(*pairs))}

    records = [
        turns({}, {}, {}),
        turns({"loss": True}, {"step_loss_mask": 0}, {}),
        turns({}, {"loss": 1}, {"loss": "False"}),
    ]
    for choice, expected in (("all", ["012", "02", "01"]), ("last_round", ["2", "02", "1"])):
        reading = read(records, None, {"algorithm.sft.turns": choice})
        assert ["".join(reading.runs(row)).replace(END, "") for row in range(3)] == expected
        assert all(item.response.loss_mask[0] and item.response.loss_mask[-1] for item in reading.items)


def test_thoughts_are_not_repeated_and_earlier_ones_are_kept(read):
    thought = "<think>\nHm.\n</think>\n\nA"
    apart = {"messages": [said("user", "Q"), said("assistant", "A", reasoning_content="Hm.")]}
    records = [chat("Q", thought, "Q", thought), apart, chat("Q", "A"), chat("Q", "A", enable_thinking=False)]
    reading = read(records, "qwen3_5_think")
    taught = f"Hm.\n</think>\n\nA{END}"
    assert list(map(reading.runs, range(4))) == [[taught] * 2, [taught], [f"\n</think>\n\nA{END}"], [f"A{END}"]]
    assert reading.prompt().endswith("<think>\n") and reading.prompt(3).endswith("</think>\n\n")
    masked = read(records[1:3], "qwen3_5_think", {"algorithm.sft.ignore_empty_think": True})
    assert [masked.runs(0), masked.runs(1)] == [[taught], [f"A{END}"]]


def test_smolvlms_reply_starts_with_one_space(read):
    reading = read([chat("Q", "A", "Q", " B")], "smolvlm", family="tiny_smolvlm")
    assert reading.runs() == [" A<end_of_utterance>", " B<end_of_utterance>"]


def test_a_replys_text_stays_text_and_its_boxes_are_filled(read):
    objects = {"ref": ["cat"], "bbox": [[0, 0, 48, 64]]}
    reading = read(
        [chat("<image>Find <ref-object>.", f"<image>{END}<|image_pad|><bbox>", images=["a.png"], objects=objects)]
    )
    assert reading.runs() == [f"<image>{END}<|image_pad|>[0, 0, 500, 1000]{END}"]
    assert [token in reading.encoder.control_token_ids for token in reading.items[0].response.token_ids].count(
        True
    ) == 1


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"prompt": "Q", "answer": "7"}, "does not end in an assistant's turn"),
        (chat("Q", "A", "Q"), "does not end in an assistant's turn"),
        (chat("Q", "A", "Q", " "), "does not end in an assistant's turn"),
        (chat("Q", "", "Q", "A"), "turn is empty"),
        (chat("", "A"), "the prompt is empty"),
        (chat("Q", [{"type": "image", "image": "a.png"}]), "which the model cannot write"),
        (chat("Q", "A" * 3000), "the conversation has 3021 tokens, over data.max_length=3000"),
        (chat("Q", "A", tools="zoom"), "its tools are neither"),
        ({"messages": [said("user", "Q"), said("assistant", "A", loss=False)]}, "none of its assistant turns"),
        ({"messages": [said("user", "Q"), said("assistant", "A", loss_scale=-1)]}, "its loss_scale is -1"),
        ({"messages": [said("user", "Q"), said("tool_call", '{"name": "f", "arguments": "{"}')]}, "a JSON object"),
        ({"messages": [said("user", "Q"), said("tool_call", CALL)]}, "its prompt offers no tools"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(read, record, problem):
    with pytest.raises(ConfigError, match=f"row 0: .*{problem}"):
        read([record])


def test_a_call_that_the_template_cannot_write_is_refused(read):
    record = {"messages": [said("user", "Q"), said("tool_call", CALL)], "tools": [ZOOM]}
    with pytest.raises(ConfigError, match=r"row 0: .*custom_chat_template=with_tools"):
        read([record], None, {CUSTOM: published("qwen3_vl").replace("message.tool_calls", "message.other")})


def test_a_call_of_a_tool_that_rl_will_not_offer_is_refused(read):
    record = {"messages": [said("user", "Q"), said("tool_call", CALL)], "tools": [ZOOM]}
    with pytest.raises(ConfigError, match="it calls 'zoom', and its prompt offers only add"):
        read([record], "qwen3_vl", agents=Agents(schemas=(ADD,)))


@pytest.mark.parametrize("key", ["response_key", "tools_key", "enable_thinking_key"])
def test_a_misspelt_column_is_refused(read, key):
    with pytest.raises(ConfigError, match=f"data.{key}=fxed.*fixed"):
        read([chat("Q", "Old", fixed="New")], None, {f"data.{key}": "fxed"})


def test_a_scored_row_is_asked_the_question_that_its_answer_belongs_to(read, tmp_path):
    def validating(record, changes):
        write_json_lines(file := tmp_path / "val.jsonl", [record])
        return read([chat("Q", "A")], None, {"data.val_files": [str(file)], **changes}).val_rows[0]

    scored = {"reward.functions": ["exact_match"]}
    row = validating(chat("2+2?", "4", "3+3?", "6"), scored)
    assert ([text for _, text in row.messages], row.answer) == (["2+2?", "4", "3+3?"], "6")
    with_call = {"messages": [said("user", "Q"), said("tool_call", CALL), said("tool", "7"), said("assistant", "7")]}
    for record, changes, problem in (
        (chat("2+2?", "4", "3+3?"), scored, "there is no answer"),
        (with_call | {"tools": [ZOOM]}, scored, "calls a tool before its last reply"),
        ({"problem": "Q", "answer": "7"}, {"algorithm.sft.enable": True}, r"set data.val_files=\[\], or name a reward"),
    ):
        with pytest.raises(ConfigError, match=problem):
            validating(record, changes)


def test_a_final_prompt_gets_no_template_and_no_system_prompt(read):
    records = [chat("Q", "A", prompt_is_final=True), chat("Q", "A", prompt_is_final=True, system="Be long.")]
    reading = read(records, None, {"data.system_prompt": "Be brief.", "data.prompt_template": "{prompt} Think."})
    assert reading.prompt(0) == reading.prompt(1) == f"<|im_start|>user\nQ{END}\n{HEADER}"


def test_shuffling_keeps_blocks_of_rows_together():
    order = RowSampler(14, 14, shuffle=True, seed=0, block_size=4).peek()
    assert order != sorted(order) == list(range(14))
    assert len(list(itertools.groupby(order, lambda row: row // 4))) == 4
