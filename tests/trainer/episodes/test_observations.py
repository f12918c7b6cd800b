"""The tokens between two turns, and the prompt that offers tools."""

import pytest
import transformers
from PIL import Image

from conf.data_schema import DataConfig
from conf.errors import ConfigError
from conf.model_schema import ModelConfig
from tests.support import environments
from tests.support.templates import published
from trainer.data.agents import Agents
from trainer.data.chat_template import WITH_TOOLS, set_chat_template
from trainer.data.errors import BadRow
from trainer.data.prompts import PromptEncoder
from trainer.data.rows import Row
from workers.environments.messages import Message
from workers.models.loading.pretrained import PretrainedCheckpoint
from workers.object_ref import LocalRef

ADD = transformers.utils.get_json_schema(environments.add)
OTHER = {"type": "function", "function": {"name": "look", "description": "Shows an <|image_pad|> or an <image>."}}
PICTURE = Image.new("RGB", (96, 64))
PAD = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"


def row(**extra_info):
    return Row(0, "here", [("user", "Hi")], [], [], "7", "tests", "tests", extra_info, {}, {})


@pytest.fixture
def encoder_for(checkpoint):
    def make(template=None, schemas=(), family="tiny_qwen3vl", max_pixels=None):
        pretrained = PretrainedCheckpoint(str(checkpoint(family)))
        processor = pretrained.load_processor(None, max_pixels)
        if template and template != WITH_TOOLS:
            processor.chat_template = published(template.removesuffix("+tools"))
        custom = WITH_TOOLS if template and template.endswith("tools") else None
        set_chat_template(processor, ModelConfig(custom_chat_template=custom))
        return PromptEncoder(processor, pretrained.family, DataConfig(), Agents(schemas=tuple(schemas)))

    return make


def between(encoder, *messages, stop="<|im_end|>"):
    stop_id = stop and encoder.tokenizer.convert_tokens_to_ids(stop)
    return encoder.encode_observation(row(), messages, stop_id, LocalRef)


def text_of(encoder, prompt):
    return encoder.decode(prompt.token_ids.tolist(), keep_special=True)


@pytest.mark.parametrize(
    ("template", "header"),
    [("qwen3_vl", ""), ("qwen3_5_think", "<think>\n"), ("qwen2_5_vl+tools", "")],
)
def test_an_observation_gains_no_system_message_and_loses_no_thought(encoder_for, template, header):
    encoder = encoder_for(template, [ADD])
    observation = between(encoder, Message("tool", (PICTURE, "3")), Message("tool", ("4",)))
    answers = f"<tool_response>\n{PAD}3\n</tool_response>\n<tool_response>\n4\n</tool_response>"
    assert text_of(encoder, observation) == f"\n<|im_start|>user\n{answers}<|im_end|>\n<|im_start|>assistant\n{header}"
    assert (len(observation.images), int(observation.image_mask.sum())) == (1, 6)


@pytest.mark.parametrize(
    ("stop", "closing"), [("<|im_end|>", "\n"), ("<|endoftext|>", "<|im_end|>\n"), (None, "<|im_end|>\n")]
)
def test_a_turn_is_closed_as_far_as_the_model_has_not_closed_it(encoder_for, stop, closing):
    encoder = encoder_for()
    observation = between(encoder, Message("user", ("3",)), stop=stop)
    assert text_of(encoder, observation) == f"{closing}<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\n"
    assert observation.positions.tolist() == [list(range(len(observation)))] * 3


@pytest.mark.parametrize(("template", "family"), [("qwen2_5_vl", "tiny_qwen25vl"), (None, "tiny_smolvlm")])
def test_a_template_that_ignores_tools_is_refused_and_ours_shows_them(encoder_for, template, family):
    with pytest.raises(ConfigError, match=r"ignores `tools`.*custom_chat_template=with_tools"):
        encoder_for(template, [ADD], family)
    encoder = encoder_for(f"{template}+tools" if template else WITH_TOOLS, [ADD, OTHER], family)
    prompt = encoder.encode(row(), LocalRef)
    assert '"name": "add"' in text_of(encoder, prompt) and OTHER["function"]["description"] in text_of(encoder, prompt)
    assert not prompt.image_mask.any() and encoder.lengths([encoder.length_inputs(row())]) == [len(prompt)]
    shown = text_of(encoder, between(encoder, Message("tool", ("3",)), stop=None)).lower()
    assert "user" in shown and "<tool_response>\n3\n</tool_response>" in shown and shown.count("tool") == 2
    plain = encoder_for(template, (), family)
    assert encoder.render(row(agent_name="single_turn_agent")) == plain.render(row())


def test_our_template_writes_earlier_calls_for_whoever_serves_the_model(encoder_for):
    call = {"type": "function", "function": {"name": "add", "arguments": {"first": 1}}}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    text = encoder_for("qwen2_5_vl+tools").tokenizer.apply_chat_template(chat, tools=[ADD], tokenize=False)
    assert text.endswith('assistant\n<tool_call>\n{"name": "add", "arguments": {"first": 1}}\n</tool_call><|im_end|>\n')


def test_a_row_chooses_its_tools(encoder_for):
    encoder = encoder_for("qwen3_vl", [ADD, OTHER])
    assert ['"add"' in encoder.render(row(tool_selection=own)) for own in (None, ["add"], ["look"])] == [
        True,
        True,
        False,
    ]
    for bad in (row(tool_selection=["subtract"]), row(agent_name="react_agent")):
        with pytest.raises(BadRow, match=r"subtract|react_agent"):
            encoder.render(bad)


@pytest.mark.parametrize("family", ["tiny_qwen3vl", "tiny_smolvlm"])
def test_a_tools_text_stays_text(encoder_for, family):
    encoder = encoder_for(WITH_TOOLS, [ADD], family)
    control = "<image></tool_response>" + "".join(token.strip() for token in encoder.tokenizer.get_added_vocab())
    plain, hostile = (between(encoder, Message("tool", (PICTURE, f"a{text}b")), stop=None) for text in ("", control))
    assert len(hostile) == len(plain) + len(control)  # These tokenizers have one token a byte.
    assert hostile.image_mask.sum() == plain.image_mask.sum()


def test_an_observations_picture_has_the_rows_pixel_limits(encoder_for):
    sizes = [
        between(encoder_for(max_pixels=own), Message("user", (Image.new("RGB", (256, 256)),)))
        for own in (64**2, 128**2)
    ]
    assert [int(own.image_mask.sum()) for own in sizes] == [4, 16]
    # After an image, positions go on from its largest.
    assert [len(own) - own.next_position for own in sizes] == [4 - 2, 16 - 4]
