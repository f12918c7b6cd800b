"""The real libraries: offline, or against a port on loopback that the test holds."""

import html
import http.server
import io
import json
import os
import pickle
import queue
import shlex
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import yaml
from PIL import Image
from swanlab.cli.sync import sync as swanlab_sync
from tensorboard.plugin_util import markdown_to_safe_html

from conf.saved import shown_config
from conf.schema import Config
from tests.support import samples
from tests.support.runs import ACTOR, read_lines
from tests.support.trackers import SwanLabSession, swanlab_sessions, tensorboard_series, wandb_sessions
from trainer.experience import Reward, Rollout
from trainer.outputs.samples import pick_samples
from trainer.tracking import relay, trackers
from trainer.tracking.messages import STEP, Entry, TrackedSample, TrackerSetup
from trainer.tracking.trackers import Trackers

KEY = "hunter2".ljust(40, "0")
REWARD, SCORE = "critic/score/mean", "val-core/test/acc/mean@1"
AWKWARD = "<think>图 ``` ![](x) **${a}** </b>"


@pytest.fixture(autouse=True)
def nowhere(monkeypatch, tmp_path):
    """No login, and for a server a port that refuses."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_")) or name == "NETRC"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "SWANLAB_API_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port.getsockname()[1]}")
        yield port


@pytest.fixture
def logged_in(monkeypatch):
    for name in ("WANDB_API_KEY", "SWANLAB_API_KEY"):
        monkeypatch.setenv(name, KEY)


def config_of(*names):
    config = Config()
    config.trainer.logger = list(names)
    return config


def files_with_secrets(folder):
    return [file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def tracker_processes():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "trainer.tracking.tracker_process" in child.cmdline()]


def curve(records, name, steps):
    return {record[STEP]: record[name] for record in records if record[STEP] in steps}


def pixels(source):
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source).convert("RGB").tobytes()


@pytest.mark.slow
def test_each_tracker_records_one_run_across_a_resume(train, logged_in, monkeypatch, tmp_path, capfd, caplog):
    """Steps 1 to 4, then 3 to 5 again at another rate. Training is logged at 2, 4 and 5, and validation at 0 and 3."""
    pictures = [samples.noise(150, 70), samples.noise(60, 130), samples.noise(1024, 256)]
    rows = [samples.record(f"{AWKWARD} <image><image>", pictures[:2]), samples.record("Not shown.")]
    rows += [samples.record("Large: <image>", pictures[2:]), samples.record("Nor this.")]
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = {
        "trainer.logger": '["console","wandb","swanlab","tensorboard"]',
        "trainer.project_name": "project",
        "trainer.experiment_name": "实验",
        "trainer.wandb.group": "group",
        "trainer.log_freq": 2,
        "trainer.log_train_generations": 5,
        "trainer.log_val_generations": 2,
        "trainer.test_freq": 3,
        "trainer.save_freq": 2,
        "trainer.total_training_steps": 4,
        "data.val_files": f"test={samples.write_records(tmp_path / 'val.parquet', rows)}",
        "reward.custom_reward_function.reward_kwargs.api_key": "hunter2",
        "ray_kwargs.ray_init.runtime_env.env_vars.SWANLAB_MODE": "offline",
        "ray_kwargs.ray_init.runtime_env.env_vars.WANDB_KEY": "hunter2",
    }
    run = train(settings)
    before = run.metrics
    resume = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": run.folder / "global_step_2"}
    train({**settings, **resume, "trainer.total_training_steps": 5, f"{ACTOR}.optim.lr": 0.03}, into=run)
    after = run.metrics
    assert curve(before, REWARD, [4]) != curve(after, REWARD, [4])
    assert [record.message for record in caplog.records if record.name == relay.__name__] == []
    assert "hunter2" not in "".join(capfd.readouterr())
    assert files_with_secrets(run.folder) == tracker_processes() == []

    run_id = json.loads((run.folder / "manifest.json").read_text())["run_id"]
    trained = [run.rollouts(5)[line] for line in (0, 3, 6, 9, 1)]  # Three responses to a group.
    validated = [read_lines(run.folder / "val_results/0.jsonl")[row]["outputs"][0] for row in (0, 2)]
    originals = [pixels(picture["bytes"]) for picture in rows[0]["images"]]

    first, second = sessions = wandb_sessions(run.folder)
    assert {(own.run.run_id, own.run.project, own.run.display_name, own.run.run_group) for own in sessions} == {
        (run_id, "project", "实验", "group")
    }
    assert second.config["actor_rollout_ref"]["actor"]["optim"]["lr"] == 0.03
    assert [(row["_step"], row[STEP]) for row in first.rows + second.rows] == [
        *((0, 0), (2, 2), (3, 3), (4, 4)),
        *((5, 3), (6, 4), (7, 5)),
    ]
    assert [(own.glob_name, own.step_metric) for own in second.all("metric") if own.glob_name] == [("*", STEP)]
    assert {name: second.rows[-1][name] for name in after[-1]} == after[-1]
    assert SCORE in first.rows[2] and REWARD not in first.rows[2]
    table = second.table(second.rows[-1], "train/generations")
    assert [(cells["row"], cells["response"], cells["answer"], cells["score"]) for cells in table] == [
        (line["row"], line["output"], line["gts"], line["score"]) for line in trained
    ]
    table = first.table(first.rows[0], "val/generations")
    assert [cells["response"] for cells in table] == validated
    assert table[0]["prompt"] == f"user: {AWKWARD} <image><image>"
    stored = [content.local_path for content in first.all("artifact")[0].manifest.contents if ".png" in content.path]
    assert len(stored) == 3 and set(originals) < set(map(pixels, stored))
    assert [own.exit_code for session in sessions for own in session.all("exit")] == [0, 0]

    first, second = sessions = swanlab_sessions(run.folder)
    assert {(own.run.id, own.run.project, own.run.name) for own in sessions} == {(run_id, "project", "实验")}
    assert yaml.safe_load((first.folder / "files/config.yaml").read_text())["trainer"]["value"]["log_freq"] == 2
    assert (first.curve(REWARD), second.curve(REWARD)) == (curve(before, REWARD, [2, 4]), curve(after, REWARD, [4, 5]))
    assert first.curve(SCORE) == curve(before, SCORE, [0, 3, 4])
    texts = [file.read_bytes().decode() for file in first.media("val/generations", 0)]
    assert AWKWARD in texts[0] and f"[response]\n{validated[1]}\n" in texts[1]
    *small, large = first.media("val/images", 0)
    assert list(map(pixels, small)) == originals
    assert sorted(Image.open(large).size) == [128, 512]

    series = tensorboard_series(run.folder)
    assert [step for step, _ in series[REWARD]] == [2, 4, 5]
    assert dict(series[REWARD]) == pytest.approx(curve(after, REWARD, [2, 4, 5]))
    assert [step for step, _ in series[SCORE]] == [0, 3, 5]
    page = markdown_to_safe_html(series["val/generations/0"][0][1])
    assert html.escape(AWKWARD, quote=False) in page and "<img" not in page
    assert [pixels(series[f"val/generations/0/image/{number}"][0][1][-1]) for number in (0, 1)] == originals


def assert_both_went_offline(folder):
    assert [row["loss"] for row in wandb_sessions(folder)[-1].rows] == [0.5]
    assert swanlab_sessions(folder)[-1].curve("loss") == {1: 0.5}
    assert files_with_secrets(folder) == tracker_processes() == []


def log_one_step(config, folder):
    with Trackers(config) as running:
        running.start(folder, "abc", 0, print)
        running.log(Entry(1, {STEP: 1, "loss": 0.5}))


@pytest.mark.slow
def test_without_a_login_a_failed_run_is_recorded_offline(tmp_path, caplog):
    said, tmp_path = [], tmp_path / "my run's folder"
    with pytest.raises(KeyError), Trackers(config_of("wandb", "swanlab")) as running:
        running.start(tmp_path, "abc", 0, said.append)
        running.log(Entry(1, {STEP: 1, "loss": 0.5}))
        raise KeyError
    assert "wandb goes on offline: UsageError: No API key" in caplog.text
    assert "swanlab goes on offline" in caplog.text and "no API key was provided" in caplog.text
    assert_both_went_offline(tmp_path)
    assert wandb_sessions(tmp_path)[0].all("exit")[0].exit_code == 1
    assert swanlab_sessions(tmp_path)[0].all("finish")[0].error
    swanlab, wandb = (shlex.split(line.split("`")[1]) for line in sorted(said))
    options = swanlab_sync.make_context("sync", swanlab[2:]).params  # The library's own parser.
    assert (options["id"], options["path"]) == ("abc", (str(swanlab_sessions(tmp_path)[0].folder),))
    assert wandb[:2] == ["wandb", "sync"] and os.path.isdir(*wandb[2:])


@pytest.mark.slow
def test_a_server_that_never_answers(nowhere, logged_in, monkeypatch, tmp_path, caplog):
    nowhere.listen()
    monkeypatch.setattr(relay, "START_TIMEOUT_S", 1)
    log_one_step(config_of("wandb", "swanlab"), tmp_path)
    assert caplog.text.count("goes on offline: it did not answer within 1 s") == 2
    assert_both_went_offline(tmp_path)


@pytest.mark.slow
def test_the_host_is_asked_and_a_key_that_it_rejects_is_not_repeated(logged_in, monkeypatch, tmp_path, caplog):
    paths = set()

    class Rejecting(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            paths.add(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(401)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Rejecting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = config_of("wandb", "swanlab")
        config.trainer.wandb.host = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("SWANLAB_API_HOST", config.trainer.wandb.host)
        log_one_step(config, tmp_path)
        server.shutdown()
    assert "/graphql" in paths and len(paths) > 1
    assert caplog.text.count("goes on offline") == 2 and "hunter2" not in caplog.text
    assert_both_went_offline(tmp_path)


def test_a_frozen_tracker_holds_up_neither_a_step_nor_the_end(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(trackers, "FINISH_TIMEOUT_S", 0.1)
    said, sample = queue.Queue(), TrackedSample(0, "x" * 2**20, "", "", 0, [])  # More than a pipe holds.
    with Trackers(config_of("tensorboard")) as running:
        running.start(tmp_path, "abc", 0, said.put)
        said.get(timeout=120)
        (process,) = tracker_processes()
        process.send_signal(signal.SIGSTOP)
        for step in range(2 * relay.MAX_BACKLOG):
            running.log(Entry(step, {"loss": 0.5}, {"train": [sample]}))
    assert "tensorboard is still busy" in caplog.text
    assert tracker_processes() == []


@pytest.mark.slow
def test_a_process_that_dies_is_replaced(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    said = queue.Queue()
    with Trackers(config_of("swanlab")) as running:
        running.start(tmp_path, "abc", 0, said.put)
        said.get(timeout=120)
        (process,) = tracker_processes()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        running.log(Entry(1, {"loss": 0.5}))
    assert "swanlab goes on offline: its process ended with status -9" in caplog.text
    assert SwanLabSession(max(tmp_path.glob("trackers/swanlab/*/*.swanlab"))).curve("loss") == {1: 0.5}


def test_a_tracker_that_cannot_write_costs_a_warning(train, tmp_path, caplog):
    (tmp_path / "trackers").touch()
    train({"trainer.logger": "[tensorboard]", "trainer.default_local_dir": tmp_path})
    assert "tensorboard is off for the rest of this run: NotADirectoryError" in caplog.text
    assert (tmp_path / "final").is_dir()


def test_the_process_outlives_a_bad_entry_and_ends_with_a_killed_driver(tmp_path):
    messages = [
        TrackerSetup(tmp_path / "trackers", "abc", "", "", None, {}, 0),
        Entry(1, {"a": "text"}),
        Entry(2, {"a": 1}),
    ]
    cut_short = b"".join(map(pickle.dumps, [*messages, Entry(3, {"a": 1})]))[:-5]
    words = [sys.executable, "-m", "trainer.tracking.tracker_process", "tensorboard", "0"]
    result = subprocess.run(words, input=cut_short, capture_output=True, timeout=120, check=True)
    assert b"cannot log step 1 (TypeError" in result.stdout
    assert tensorboard_series(tmp_path)["a"] == [(2, 1)]


def test_refusals_come_together_and_before_the_run(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)  # How Python marks a package as absent.
    message = refused(
        {
            "trainer.logger": "[wandb,swanlab,tensorboard]",
            "trainer.project_name": "a/b",
            "trainer.wandb.host": "https://me:hunter2@wandb.invalid",
        }
    )
    assert "`pip install tensorboard`" in message
    assert message.count("does not accept trainer.project_name=a/b") == 2
    assert "with no login" in message and "hunter2" not in message


def test_the_config_that_trackers_get_hides_tokens_and_keeps_text():
    config = Config()
    keywords = {"judge": "https://judge.invalid/v1?api-key=hunter2&v=2", "answer_key": "${a}", "OPENAI_KEY": "hunter2"}
    config.ray_kwargs.ray_init.runtime_env = {"env_vars": keywords}
    assert shown_config(config)["ray_kwargs"]["ray_init"]["runtime_env"]["env_vars"] == {
        "judge": "https://judge.invalid/v1?api-key=<hidden>&v=2",
        "answer_key": "${a}",
        "OPENAI_KEY": "<hidden>",
    }
    config.actor_rollout_ref.rollout.engine_kwargs.vllm = {"hf_token": KEY, "tokenizer_mode": "slow"}
    engine = shown_config(config)["actor_rollout_ref"]["rollout"]["engine_kwargs"]["vllm"]
    assert engine == {"hf_token": "<hidden>", "tokenizer_mode": "slow"}
    assert relay.hide_secrets({"WANDB_API_KEY": KEY}, f"{KEY} is invalid") == "<hidden> is invalid"


def test_a_sample_shows_a_videos_first_frame_and_outlives_its_files(check, tmp_path):
    clip = samples.video(4, fps=2)
    record = {**samples.record("<video>", answer="7"), "videos": [clip]}
    job = check(samples.write_records(tmp_path / "video.parquet", [record]))
    row = job.train_rows[0]
    rows = [row, replace(row, images=[str(tmp_path / "gone.png")], videos=[], answer={"box": "图"})]
    sample = SimpleNamespace(text="half a pair: \ud83d", reward=Reward(score=1), response=SimpleNamespace(turns=()))
    rollouts = [Rollout(row, None, [sample]) for row in rows]
    shown, without_image = pick_samples(rollouts, 5, job.config.data)
    assert list(map(pixels, shown.images)) == [pixels(clip["video"][0]["bytes"])]
    assert (without_image.images, without_image.answer, shown.response) == ([], '{"box": "图"}', "half a pair: ?")
