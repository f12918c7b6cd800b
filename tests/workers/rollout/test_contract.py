"""What every engine must do. Each engine and family starts once, and the tests leave its weights as they were."""

import ipaddress
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image

from tests.support.comparison import BOUND, assert_engine_agrees
from tests.support.engines import case, running
from tests.support.formulas import Settings
from tests.support.oracle import Oracle, part_of
from tests.support.runs import MODEL, ROLLOUT
from tests.support.samples import noise, record, video, write_records
from trainer.episodes.tokens import EMPTY_RESPONSE, with_inserted, with_sampled
from workers.cluster.worker_process import WorkerError
from workers.environments.messages import Message
from workers.object_ref import LocalRef
from workers.rollout.client.process import EngineProcess
from workers.rollout.engine import Engine
from workers.rollout.requests import GroupRequest, Request

# In CI, tests/end_to_end/test_engines.py runs vLLM with the MoE.
IN_CI = {("vllm", "tiny_qwen25vl"), ("sglang", "tiny_qwen3vl")}
CASES = [
    case(engine, family, in_ci=engine == "native" or (engine, family) in IN_CI)
    for engine in ("native", "vllm", "sglang")
    for family in ("tiny_qwen3vl", "tiny_qwen25vl", "tiny_qwen3vl_moe")
]
CASES += [case(engine, "tiny_qwen35") for engine in ("vllm", "sglang")]  # Its prefix cache holds recurrent states.
pytestmark = pytest.mark.parametrize(("engine", "family"), CASES, scope="module")

CAP_IN_TOKENS = 12
LONG = 250  # Tokens of a response that outlasts the short ones by several steps.
KEYS = {
    "gpu_memory_utilization": 0.3,
    "max_num_seqs": 20,
    "max_num_batched_tokens": 96,  # Less than the prompts together, so that chunks cut through images.
    "max_model_len": 400,
    "cudagraph_capture_sizes": [1, 4],
}


@pytest.fixture(scope="module")
def side(family):
    """Of an image token, in pixels."""
    return 28 if family == "tiny_qwen25vl" else 32


@pytest.fixture(scope="module")
def records(side):
    """No image is a whole number of patches. The video is long enough for its time positions to pass its height."""
    rows = [
        record("<image>Find x.", [noise(300, 170)]),
        record("What is 3 + 4? Write <think> first, and then give the answer as a number, without any unit."),
        record("Compare <image> with <image>, then answer in one short sentence.", [noise(100, 60), noise(37, 211)]),
        record("<video> or <image>?", [noise(300, 170)]),
    ]
    return [{**row, "videos": [video(6, 1.0, (2 * side, 3 * side))] * (number == 3)} for number, row in enumerate(rows)]


@pytest.fixture(scope="module")
def rig(engine, family, side, records, one_step, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    settings = {**one_step, "rollout": engine, f"{MODEL}.path": checkpoint(family)}
    settings |= {"data.train_files": write_records(folder / "rows.parquet", records)}
    settings |= {"data.max_pixels": CAP_IN_TOKENS * side**2, **{f"{ROLLOUT}.{key}": own for key, own in KEYS.items()}}
    settings |= {f"{ROLLOUT}.engine_kwargs.vllm.block_size": 32, f"{ROLLOUT}.engine_kwargs.sglang.page_size": 1}
    with running(settings, folder) as started:
        started.settings = next((note["settings"] for note in started.take_notes() if "settings" in note), None)
        yield started


@pytest.fixture
def oracle(rig, family, side, records, checkpoint):
    made = Oracle(checkpoint(family), records)
    made.processor.image_processor.size["longest_edge"] = CAP_IN_TOKENS * side**2
    rig.set_weights(made.weights())
    yield made
    rig.engine.abort(range(1000))  # What a failed test left would fail the others.


def request(number, max_tokens, seed=None, stops=(), tail=()):
    return Request(number, (number if seed is None else seed, 7), max_tokens, stops, np.array(tail, np.int32))


def group(prompt, *requests):
    return GroupRequest(prompt, requests)


def assert_equals_oracle(oracle, prompt, result, tail=()):
    tokens = result.response.token_ids.tolist()
    with torch.no_grad():
        log_probs = oracle.logits(prompt.row, [*tail, *tokens])[len(tail) :].log_softmax(dim=-1)
    expected = log_probs[range(len(tokens)), tokens].tolist()
    assert result.response.log_probs.tolist() == pytest.approx(expected, abs=BOUND)


def test_each_request_has_its_own_limit_and_stop_tokens(rig, oracle):
    """The model's own stop tokens are every sixth and the end-of-turn token. A request's replace them."""
    end_of_turn, fifths = oracle.processor.tokenizer.eos_token_id, tuple(range(1, 320, 5))
    requests = [request(0, 1), request(1, 5), request(2, 9), request(3, 99, stops=fifths), request(4, 99, stops=None)]
    rig.submit(group(rig.prompts[0], *requests))
    results = rig.results(until=range(5))
    assert [len(results[number].response) for number in range(3)] == [1, 5, 9]
    assert [results[number].response.truncated for number in range(5)] == [True] * 3 + [False] * 2
    for number, stops in ((3, set(fifths)), (4, {*range(0, 320, 6), end_of_turn})):
        *body, last = results[number].response.token_ids.tolist()
        assert last in stops and not stops & set(body)
    assert not any(result.aborted for result in results.values())

    with torch.no_grad():  # Now the model often ends its turn.
        oracle.model.get_output_embeddings().weight[end_of_turn] *= 30
    rig.set_weights(oracle.weights())
    rig.submit(group(rig.prompts[1], *(request(number, 12, stops=(1,)) for number in range(8))))
    responses = [result.response.token_ids.tolist() for result in rig.results(until=range(8)).values()]
    assert any(end_of_turn in tokens[:-1] for tokens in responses)
    assert all(len(tokens) == 12 or tokens[-1] == 1 for tokens in responses)


def test_each_request_has_its_own_seed(rig, oracle, engine):
    if engine == "sglang":
        pytest.skip("it draws from one stream, unless its deterministic kernels for GPUs are on")
    prompt = rig.prompts[0]
    rig.submit(group(prompt, request(0, 8, seed=1), request(1, 8, seed=2)), group(prompt, request(2, 6, seed=1)))
    tokens = {number: result.response.token_ids.tolist() for number, result in rig.results(until=range(3)).items()}
    assert tokens[0] != tokens[1] and tokens[0][:6] == tokens[2]


def test_tails_equal_the_oracle(rig, oracle):
    """A tail may hold what looks like an image, since the model may have sampled that."""
    config = oracle.model.config
    tails = [[], [11], [*range(20, 60)], [9, config.vision_start_token_id, config.image_token_id, 9]]
    for prompt in rig.prompts:
        rig.submit(group(prompt, *(request(number, 4, tail=tail) for number, tail in enumerate(tails))))
        for number, result in rig.results(until=range(4)).items():
            assert len(result.response) == 4
            assert_equals_oracle(oracle, prompt, result, tails[number])


def test_results_arrive_as_they_finish_and_requests_may_come_late(rig, oracle):
    """The late group has the video, which the tiny Qwen3-VL normalises in another way than the running image."""
    rig.submit(group(rig.prompts[0], request(0, LONG), request(1, 2)))
    assert rig.results(until={1}).keys() == {1}
    rig.submit(group(rig.prompts[2], request(2, 3)), group(rig.prompts[3], request(3, 3)))
    results = rig.results(until={2})
    assert 0 not in results
    results |= rig.results(until={0, 3} - results.keys())
    assert len(results[0].response) == LONG and rig.engine.step() == []
    for number in (0, 2, 3):
        assert_equals_oracle(oracle, rig.prompts[number], results[number])


def test_an_aborted_request_returns_what_it_has_and_can_be_continued(rig, oracle, engine):
    """Request 10 goes on, though its id starts with an aborted one's. Those from 100 on are too many to have begun."""
    prompt, queued = rig.prompts[0], range(100, 100 + 3 * KEYS["max_num_seqs"])
    rig.submit(group(prompt, request(0, 3), request(1, LONG, seed=5), request(10, LONG, seed=5)))
    rig.results(until={0})
    rig.submit(*(group(rig.prompts[1], request(number, LONG), request(number + 1, LONG)) for number in queued[::2]))
    assert not rig.engine.step()
    aborted = {result.id: result for result in rig.engine.abort([0, 1, *queued])}
    assert aborted.keys() == {1, *queued}
    assert all(result.aborted and not result.response.truncated for result in aborted.values())
    assert not len(aborted[queued[-1]].response)
    tail = aborted[1].response.token_ids.tolist()
    assert 3 <= len(tail) < LONG - 4
    assert_equals_oracle(oracle, prompt, aborted[1])

    rig.submit(group(prompt, request(1, 4, seed=5, tail=tail)))
    results = rig.results(until={1})
    assert results.keys() == {1}
    results |= rig.results(until={10})
    assert len(results[10].response) == LONG and not results[10].aborted
    assert_equals_oracle(oracle, prompt, results[1], tail)
    if engine == "native":  # The others go on with new random numbers.
        assert [*tail, *results[1].response.token_ids] == results[10].response.token_ids[: len(tail) + 4].tolist()


def test_the_drivers_call_does_not_wait_for_aborted_requests(rig, monkeypatch):
    assert not rig.engine.advance([group(rig.prompts[1], request(0, LONG), request(1, LONG))], True)
    assert len(rig.engine.abort([0, 1])) == 2
    monkeypatch.setattr(rig.engine, "step", lambda: pytest.fail("It stepped an idle engine."))
    assert rig.engine.advance([], False) == []


def test_ids_and_log_probs_equal_the_oracle_under_a_pixel_cap(rig, oracle):
    """An engine that resized or expanded an image again would see other tokens than the trainer."""
    lines = rig.generate()
    assert [line["row"] for line in lines] == [row for row in range(4) for _ in range(3)]
    assert lines[0]["prompt_ids"].count(oracle.model.config.image_token_id) <= CAP_IN_TOKENS
    assert_engine_agrees(lines, oracle)


def test_responses_end_at_a_stop_token_or_a_limit(rig, oracle):
    stops = {*range(0, 320, 6), oracle.processor.tokenizer.eos_token_id}
    lines = rig.generate(n=6)
    assert {line["truncated"] for line in lines} == {False, True}
    for line in lines:
        *body, last = line["response_ids"]
        assert not stops & set(body)
        assert line["truncated"] == (last not in stops)
        assert len(body) == 7 or not line["truncated"]
    for line in rig.generate(n=1, ignore_eos=True, max_tokens=300, max_total=(total := len(rig.prompts[1]) + 120)):
        assert len(line["prompt_ids"]) + len(line["response_ids"]) == total
        assert line["truncated"]


def test_greedy_equals_generate(rig, oracle):
    for line in rig.generate(n=1, temperature=0.0):
        assert line["response_ids"] == oracle.greedy(line["row"], 8)


@pytest.mark.parametrize(
    "changes", [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.3}, {"repetition_penalty": 1.5}], ids=str
)
def test_sampling_settings_and_the_log_probs_that_each_engine_reports(rig, oracle, engine, changes):
    """SGLang reports before truncation, and penalises the response's tokens only."""
    penalty = transformers.RepetitionPenaltyLogitsProcessor(changes.get("repetition_penalty", 1.0))
    cuts = [
        transformers.TopKLogitsWarper(changes.get("top_k", 320)),
        transformers.TopPLogitsWarper(changes.get("top_p", 1)),
        transformers.MinPLogitsWarper(changes.get("min_p", 0)),
    ]
    for line in rig.generate(temperature=0.6, ignore_eos=True, **changes):
        with torch.no_grad():
            logits = oracle.logits(line["row"], line["response_ids"])
        for position, token in enumerate(line["response_ids"]):
            seen = line["prompt_ids"] * (engine != "sglang") + line["response_ids"][:position]
            seen = torch.tensor([seen], dtype=torch.long)
            whole = penalty(seen, logits[None, position]) / 0.6
            sampled_from = transformers.LogitsProcessorList(cuts)(seen, whole)
            assert sampled_from[0, token].isfinite()
            reported = (whole if engine == "sglang" else sampled_from).log_softmax(dim=-1)[0, token]
            assert line["rollout_log_probs"][position] == pytest.approx(reported.item(), abs=BOUND)


def test_draws_follow_the_seed_and_the_step(rig, oracle, engine):
    def draws(prompts=rig.prompts[:1], **changes):
        return [line["response_ids"] for line in rig.generate(prompts, ignore_eos=True, **changes)]

    first = draws()
    assert len({tuple(tokens) for tokens in first}) == 3
    assert first not in (draws(seed=1), draws(step=2), draws(stream=1))
    assert draws(n=1) == draws(n=1)
    if engine != "sglang":  # Its draws depend on what else is in the batch.
        assert draws(rig.prompts)[:3] == first


def test_one_stream_as_on_an_npu_still_follows_the_step(rig, oracle, engine, monkeypatch):
    if engine != "vllm":
        pytest.skip("only vllm-ascend needs it")

    def draws(**changes):
        return [tuple(line["response_ids"]) for line in rig.generate(rig.prompts[:1], ignore_eos=True, **changes)]

    with_own_streams = draws()
    monkeypatch.setattr(rig.engine.feeder, "shares_one_stream", True)
    first = draws()
    assert len(set(first)) == 3 and first == draws() and first not in (with_own_streams, draws(step=2))


def test_a_sampled_placeholder_is_an_ordinary_token(rig, oracle):
    oracle.settings = Settings(temperature=2.0)
    lines = rig.generate(rig.prompts[:1], n=20, max_tokens=120, temperature=2.0, ignore_eos=True)
    lines = [line for line in lines if oracle.model.config.image_token_id in line["response_ids"][:-1]]
    assert lines
    assert_engine_agrees(lines, oracle)


@pytest.mark.parametrize("part", ["vision", "aligner", "language"])
def test_nothing_computed_with_old_weights_is_used_again(rig, oracle, part):
    """The engine stays awake, since sleeping would empty its caches for it."""
    before = rig.generate(rig.prompts[:1], n=1, max_tokens=1)
    with torch.no_grad():
        for name, weight in oracle.weights().items():
            weight *= 1.2 if part_of(name) == part else 1
    rig.set_weights(oracle.weights())
    assert_engine_agrees(rig.generate(), oracle)
    with pytest.raises(AssertionError):
        assert_engine_agrees(before, oracle)


def test_every_tensor_arrives_after_a_sleep(rig, oracle):
    """A sleeping engine drops its weights, so the next sync must leave none out."""
    rig.set_weights({name: torch.zeros_like(weight) for name, weight in oracle.weights().items()})
    rig.generate(rig.prompts[:1], n=1, max_tokens=1)
    rig.engine.rank.acquire_device(rig.actor.backend)
    assert rig.engine.missing_weights() == oracle.weights().keys()
    rig.set_weights(oracle.weights())
    assert_engine_agrees(rig.generate(), oracle)


@pytest.mark.parametrize("name", ["model.visual.blocks.0.attn.qvk.weight", "model.visual.blocks.0.attn.qvk.bias"])
def test_a_tensor_that_the_engine_does_not_take_is_an_error(rig, oracle, engine, name):
    """Both engines would pass over the bias in silence."""
    bucket = {name: torch.zeros(4, device=rig.engine.device.kind)}
    with pytest.raises(WorkerError, match=f"no place for {name}"):
        rig.roles.rollout.workers.broadcast(Engine.load_weights, bucket)
    if engine != "native":
        with pytest.raises(RuntimeError, match="qvk"):
            rig.engine._load(bucket)
            rig.engine.wake_up()


def test_a_group_computes_its_prompt_and_images_once(rig, oracle, engine):
    if not rig.settings:
        pytest.skip("only the CPU shims count; tests/trainer/step/test_work_done.py counts the native engine's work")
    prompt = rig.prompts[2]
    rig.take_notes()
    rig.generate([prompt], n=8, max_tokens=1)
    notes = rig.take_notes()
    patches, tokens = (sum(note.get(kind, 0) for note in notes) for kind in ("patches", "tokens"))
    assert patches == 4 * prompt.image_mask.sum()
    # vLLM shares whole blocks only, and SGLang all but one token. Its tower's position lookups count as 8 more.
    assert len(prompt) <= tokens <= len(prompt) + 8 * (len(prompt) % 32 if engine == "vllm" else 2)


def test_a_later_turn_finds_the_earlier_ones_in_the_cache(rig, engine, family):
    if not rig.settings or family == "tiny_qwen35":
        pytest.skip("only the CPU shims count, and both engines cache a delta net's state only now and then")
    job, response = rig.roles.job, EMPTY_RESPONSE
    for turn in range(3):
        if turn:
            message = Message("user", (Image.new("RGB", (96, 64), (turn, 7, 9)), "And now?"))
            observation = job.encoder.encode_observation(job.train_rows[0], [message], None, LocalRef)
            response = with_inserted(response, observation)
        rig.take_notes()
        rig.submit(group(rig.prompts[0], Request(0, (0,), 3, (), response.token_ids, response.images, True)))
        response = with_sampled(response, rig.results([0])[0].response)
    patches, tokens = map(
        sum, zip(*((own.get("patches", 0), own.get("tokens", 0)) for own in rig.take_notes()), strict=True)
    )
    assert patches == 4 * observation.image_mask.sum()
    assert tokens < 2 * len(observation)  # The observation before it, of the same length, is not computed again.


def test_pixels_reach_the_engine_as_bytes_outside_its_pipe(rig, oracle, engine, monkeypatch):
    """Without the video, whose normalization differs in the tiny Qwen3-VL, the engine normalises on its device."""
    if engine == "native":
        pytest.skip("it shares the rank's process")
    sent, call = [], EngineProcess.call
    monkeypatch.setattr(EngineProcess, "call", lambda *all_of: sent.append(all_of[1:]) or call(*all_of))
    lines = rig.generate(rig.prompts[:3], n=16, max_tokens=2)  # More than SGLang is given at a time.
    assert [line["row"] for line in lines] == [row for row in range(3) for _ in range(16)]
    assert_engine_agrees(lines[::16], oracle)
    groups = [own[1] for own in sent if own[0] == "submit"]
    for group, prompt in zip(groups, rig.prompts[:3], strict=True):
        pixels = {image.key: image.pixels.get() for image in prompt.images}
        if pixels:
            assert group.pixels.dtype == torch.uint8
            assert group.pixels.shapes == {key: own.shape for key, own in pixels.items()}
            assert len(pickle.dumps(group)) < min(own.nbytes for own in pixels.values())


def test_pixels_are_freed_when_no_request_needs_them(rig, oracle, engine):
    if engine == "native":
        pytest.skip("it shares the rank's process")

    def blocks():
        processes = [psutil.Process(), psutil.Process(rig.engine.pid)]
        files = [file for process in processes for file in Path(f"/proc/{process.pid}/fd").iterdir()]
        names = [str(file.resolve()) for file in files] + [own.path for p in processes for own in p.memory_maps(False)]
        return sum("lookonce-bucket" in name for name in names)

    rig.submit(group(rig.prompts[0], request(0, 2), request(1, 2)), group(rig.prompts[2], request(2, LONG)))
    rig.results(until={0, 1})
    rig.engine.step()
    while_one_runs = blocks()
    rig.engine.abort([2])
    assert while_one_runs <= 1 and not blocks()


def test_its_sockets_are_on_loopback(rig, oracle, engine):
    if engine == "native":
        pytest.skip("it shares the rank's process")
    rig.generate(rig.prompts[:1], n=1, max_tokens=1)
    server = psutil.Process(rig.engine.pid)
    sockets = [socket for process in (server, *server.children(recursive=True)) for socket in process.net_connections()]
    addresses = {end.ip.removeprefix("::ffff:") for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def test_the_keys_reach_the_engine(rig, engine):
    if not rig.settings:
        pytest.skip("only the CPU shims note the settings")
    expected = {
        "vllm": {**KEYS, "enable_chunked_prefill": True, "enforce_eager": False, "block_size": 32},
        "sglang": {
            "mem_fraction_static": 0.3,
            "max_running_requests": 20,
            "chunked_prefill_size": 96,
            "context_length": 408,
            "cuda_graph_bs_decode": [1, 4],
            "disable_cuda_graph": False,
            "page_size": 1,
        },
    }[engine]
    if engine == "vllm":  # With videos it is raised, so that vLLM's cache of image features holds a whole one.
        expected["max_num_batched_tokens"] = max(96, *map(len, rig.prompts))
    assert {name: rig.settings[name] for name in expected} == expected
