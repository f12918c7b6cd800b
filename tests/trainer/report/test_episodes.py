"""Episodes, and steps that trained on no group, in the report, the trackers' samples, the console and the dumps."""

import base64
import io
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from conf.schema import Config
from tests.support import environments
from tests.support.episodes import runs_of, with_environment
from tests.support.runs import ROLLOUT, read_lines
from tests.support.samples import record, write_records
from tests.support.trackers import tensorboard_series
from trainer.experience import Reward, Rollout, Sample
from trainer.outputs.samples import groups_for_report, pick_samples
from workers.turn import Failure, ToolCall, Turn

MARKUP = '"><i id=own><script>1</script>\ud83d'


def jpeg(shade):
    Image.new("RGB", (20, 10), (shade,) * 3).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def rollout_of(*episodes):
    """A group whose episodes have their indices as scores."""
    samples = [Sample(SimpleNamespace(turns=tuple(turns), loss_mask=None)) for turns in episodes]
    for score, sample in enumerate(samples):
        sample.text, sample.reward = "whole", Reward(score, left_out=bool(sample.response.turns[-1].failure))
    return Rollout(
        SimpleNamespace(number=3, messages=[("user", "Why?")], answer="7", images=[], videos=[]), None, samples
    )


def stored(rollout):
    return groups_for_report([rollout], 4, 4, Config().data)


def test_the_page_and_the_trackers_show_each_turn_in_order_as_text(write_run, page_of):
    calls = (ToolCall("look", 0.5), ToolCall(MARKUP, -0.05, error=MARKUP))
    first = Turn("First", (("tool", (jpeg(200), MARKUP)),), 0.25, calls)
    rollout = rollout_of([first, Turn(MARKUP, was_cut=True)], [Turn("Oh", failure=Failure("crash", MARKUP))])
    (group,) = stored(rollout)
    group["responses"][0]["turns"][0]["observation"].append({"role": "tool", "picture": 'x" onerror="1'})
    page, shown = page_of(write_run(samples={4: [group]})), MARKUP[:-1] + "\ufffd"
    assert not page.all("script") and not page.all("i")
    assert [image["src"].partition(",")[2] for image in page.all("img")] == [base64.b64encode(jpeg(200)).decode()]
    assert (
        f"Turn 1 · reward 0.250 First Called look · reward 0.500 Called {shown} · reward -0.050 · failed {shown} "
        f"tool {shown} (a picture that was not kept) Turn 2 · cut at a length limit {shown} "
        f"left out Turn 1 Oh crash: {shown}"
    ) in page.text

    (sample,), shown = pick_samples([rollout], 2, Config().data), MARKUP[:-1] + "?"
    assert sample.response == (
        f"[turn 1 of 2, reward 0.25]\nFirst\n[call look, reward 0.5]\n[call {shown}, reward -0.05, failed]\n"
        f"[tool]\n[image 0]\n{shown}\n\n[turn 2 of 2, cut]\n{shown}"
    )
    (picture,) = (Image.open(io.BytesIO(image)) for image in sample.images)
    assert (picture.format, picture.getpixel((0, 0))) == ("PNG", (200, 200, 200))


def test_what_is_stored_is_bounded_and_the_best_and_worst_episodes_keep_their_pictures(write_run, page_of):
    def episode(name):
        return [Turn(name + "a" * 10**5, (("user", (jpeg(0), *["b" * 10**5] * 30)),))] * 50

    rollout = rollout_of(*map(episode, "0123455"))
    (group,) = stored(rollout)
    pictures = [json.dumps(response).count('"picture": "') for response in group["responses"]]
    assert pictures == [8, 8, 0, 0, 8, 8, 8]  # The last two are equal, and count once.
    assert len(json.dumps(group["responses"][0])) < 300_000
    text = page_of(write_run(samples={4: [group]})).text
    assert "Not shown: 38 turns. Turn 45 " in text and "Turn 50 " in text and "Not shown: 15 more" in text


def test_charts_of_turns_tools_and_carried_groups_skip_the_steps_without_a_group(write_run, page_of):
    def metrics(step):
        always = {"timing_s/step": 1, "training/off_policy/trained_groups": step % 2 * 4, "tools/failures/crash": 0}
        batch = {"critic/score/mean": 0.5, "num_turns/mean": 4, "tools/failures/timeout": 1, "tools/look/area": 2}
        return always | (batch | {"rewards/left_out": 1} if step % 2 else {"val-aux/num_turns/mean": 6})

    page = page_of(write_run(metrics=metrics, scores={4: [1, 0]}))
    assert [chart["aria-label"].removesuffix(", by step") for chart in page.all("svg")] == [
        *("Accuracy: val", "Reward", "Seconds a step", "Turns, with prompt and observations", "Turns in validation"),
        *("Failed episodes: timeout", "Tool: look/area", "Groups trained on"),
    ]
    assert "step 3: 0.500" in page.text and "step 2: 0.500" not in page.text and "not finite" not in page.text
    assert "left out 2 responses, because an environment or a reward failed" in page.text
    assert len(page.all("tr")) == len(page_of(write_run("plain", scores={4: [1, 0]})).all("tr")) - 2  # Two phases.


def test_a_reported_step_without_a_group_is_made_up_for_by_the_next():
    picked, rollout = [0], rollout_of([Turn("a")])
    for step in range(1, 41):
        picked += [step] * len(groups_for_report([rollout] * (step % 4 == 2), step, 40, Config().data, picked[-1]))
    assert picked[1:] == list(range(2, 40, 4))


@pytest.mark.slow
def test_a_run_whose_first_step_finishes_no_episode(train, tmp_path, capsys, parse):
    file = write_records(tmp_path / "rows.parquet", [record("Why?"), record("How?")])
    settings = {"data.train_files": file, "data.val_files": f"quiz={file}", "data.train_batch_size": 2}
    settings |= {f"{ROLLOUT}.partial_tokens": 5, f"{ROLLOUT}.ignore_eos": True, "rollout_correction": "token_is"}
    settings |= {"trainer.logger": "[console,tensorboard]", "trainer.log_train_generations": 1}
    run = train(settings | with_environment("Endless", max_assistant_turns=2) | {"trainer.total_training_steps": 2})
    out = capsys.readouterr().out
    assert "step 1/2 | groups 0 | carried 2 | time" in out and "| turns 4.0 |" in out and "num_turns" not in out

    line = run.rollouts(2)[0]
    assert line["num_turns"] == 4 and len(line["turns"]) == len(runs_of(line, 1)) == 2
    assert [(turn["observation"], turn["reward"], turn["calls"], turn["failure"]) for turn in line["turns"]] == [
        ([{"role": "user", "text": "See 11.", "images": 1}], 1.0, [], None),
        ([], 1.0, [], None),
    ]
    picture = read_lines(run.folder / "samples/2.jsonl")[0]["responses"][0]["turns"][0]["observation"][0]["picture"]
    assert Image.open(io.BytesIO(base64.b64decode(picture))).size == environments.pictures(11)[0].size
    page = parse((run.folder / "report.html").read_text(encoding="utf-8"))
    assert f"data:image/jpeg;base64,{picture}" in [image["src"] for image in page.all("img")]
    assert "Turns in validation" in page.text and "Staleness of a response's start" in page.text

    series = tensorboard_series(run.folder)
    assert series["training/off_policy/trained_groups"] == [(1, 0), (2, 2)]
    ((step, text),) = series["train/generations/0"]
    assert step == 2 and b"[user]\n[image 0]\nSee 11.\n\n[turn 2 of 2" in text
    assert "train/generations/0/image/0" in series
