import os

import pytest
import yaml
from hydra.core.config_store import ConfigStore

from conf.errors import ConfigError
from conf.saved import saved_config
from tests.support.configs import apply_keys_to_cached_groups
from tests.support.runs import ACTOR, MODEL, ROLLOUT, as_arguments, read_lines
from trainer.cli.compose import compose_runs
from trainer.main_ppo import main


def compose(*arguments):
    (config,) = compose_runs(list(arguments))
    return config


@pytest.mark.parametrize(
    "arguments",
    [
        "data.train_files=rows.parquet data.train_batch_size=4 reward.timeout_s=null trainer.seed=2 trainer.seed=3",
        f"{ACTOR}.clip_ratio_high=0.5 algorithm=dapo rollout_correction=bypass strategy=megatron model=tiny_qwen3vl",
        f"rollout=vllm +{ROLLOUT}.engine_kwargs.vllm.block_size=32 rollout.nnodes=1 {MODEL}.freeze=[vision]"
        " actor_rollout_ref.hybrid_engine=false reward.custom_reward_function.path=mine.py",
    ],
    ids=["keys", "groups", "aliases"],
)
def test_the_tests_quick_way_to_compose_gives_the_same_config(arguments):
    words = ["device=cpu", *arguments.split()]
    assert apply_keys_to_cached_groups(words) == compose(*words)


def test_precedence(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("actor_rollout_ref: {model: {path: from/recipe}, rollout: {n: 9}}")

    def path(*arguments):
        return compose(*arguments).actor_rollout_ref.model.path

    assert path() == "Qwen/Qwen3-VL-2B-Instruct"
    assert path(f"recipe={recipe}") == "from/recipe"
    assert path("model=smolvlm_256m", f"recipe={recipe}") == "HuggingFaceTB/SmolVLM-256M-Instruct"
    assert path(f"{MODEL}.path=from/key", "model=smolvlm_256m", f"recipe={recipe}") == "from/key"
    assert path("recipe=smoke").endswith("tiny_qwen3vl")
    assert path("recipe=smoke", "model=tiny_qwen25vl").endswith("tiny_qwen25vl")
    assert compose(f"recipe={recipe}", "rollout=native").actor_rollout_ref.rollout.n == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["a.json#100", "数据/训练.parquet", "my data (1).parquet", "x/a=b,c.parquet", "it's", "007"]
)
def test_text_stays_as_typed(name):
    config = compose(f"data.train_files={name}", f"trainer.experiment_name={name}")
    assert config.data.train_files == [os.path.abspath(name)]
    assert config.trainer.experiment_name == name


@pytest.mark.parametrize("typed", ["[/a#1,/数据 b]", "[/a#1, /数据 b]", "['/a#1', \"/数据 b\"]"])
def test_lists_of_files(typed):
    assert compose(f"data.val_files={typed}").data.val_files == ["/a#1", "/数据 b"]


def test_geo3k_is_the_default_and_gives_way_to_ones_own_files():
    data = compose().data
    assert (data.train_files, data.val_files) == (["hiyouga/geometry3k@train"], ["hiyouga/geometry3k@test"])
    assert data.prompt_template.startswith("{prompt} Reason")
    assert data.prompt_template.endswith("tags, then give the final answer in \\boxed{}.")
    own = compose("data.train_files=mine.json").data
    assert (own.val_files, own.prompt_template) == ([], None)
    limits = [(one.max_prompt_length, one.max_response_length, one.filter_overlong_prompts) for one in (data, own)]
    assert limits == [(1024, 2048, True), (512, 512, False)]
    typed = compose("data=geo3k", "data.train_files=copy.parquet").data
    assert (typed.val_files, typed.prompt_template) == ([], data.prompt_template)
    assert compose("data.prompt_template={prompt}, in \\boxed{}").data.prompt_template == "{prompt}, in \\boxed{}"


@pytest.mark.parametrize("typed", ["[one=/a.json#5,two=org/set@test]", "{one:'/a.json#5',two:org/set@test}"])
def test_named_sets(typed):
    assert compose(f"data.val_files={typed}").data.val_files == ["one=/a.json#5", "two=org/set@test"]


def test_verls_spellings():
    config = compose(
        f"+{ROLLOUT}.n=7",
        f"{ACTOR}.grad_clip=3",
        f"{MODEL}.freeze=vision",
        'trainer.logger=["console"]',
        "custom_reward_function.reward_kwargs={a:1}",
        "custom_reward_function.reward_kwargs.b=2",
        "custom_reward_function.reward_kwargs.tag=</答案>, http://h/v1?a=b#c",
        "hydra.run.dir=/runs/a",
        "recipe=null",
        "trainer.seed=4",
        "trainer.seed=3",
        "trainer.seed=4",
    )
    assert config.actor_rollout_ref.rollout.n == 7
    assert config.actor_rollout_ref.actor.optim.clip_grad == 3
    assert config.actor_rollout_ref.model.freeze == ["vision"]
    assert config.reward.custom_reward_function.reward_kwargs == {"a": 1, "b": 2, "tag": "</答案>, http://h/v1?a=b#c"}
    assert config.trainer.default_local_dir == "/runs/a"
    assert config.trainer.seed == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (f"{MODEL}.freez=[vision]", f"Did you mean {MODEL}.freeze?"),
        (f"+{MODEL}.share_prefx=false", f"Did you mean {MODEL}.share_prefix?"),
        ("rollout.n=2", f"Did you mean {ROLLOUT}.n or reward.reward_model.rollout.n?"),
        ("recipie=smoke", "Did you mean recipe?"),
        ("model=llava", "There is no model=llava. Choose one of: qwen25vl_32b"),
        ("model=Qwen/Qwen3-VL-4B-Instruct", f"set {MODEL}.path"),
        ("device=0", "Choose one of: auto, cpu, gpu"),
        ("algorithm=null", "Choose one of"),
        ("recipe=quick", "quickstart"),
        ("recipe=absent.yaml", "Cannot read the recipe absent.yaml"),
        ("trainer.seed=one", "Bad value for trainer.seed"),
        ("trainer.seed=1,2", "--multirun"),
        (f"{ROLLOUT}.n=0", "Make it at least 1"),
        (f"{ROLLOUT}.top_p=nan", "a finite number"),
        (f"{MODEL}.freeze=[vit]", "one of vision, aligner, language"),
        (f"{MODEL}.freeze=[vision,aligner,language]", "nothing would train"),
        (f"{ACTOR}.ppo_mini_batch_size=100", "ppo_mini_batch_size=64, or another divisor"),
        ("smoke", "Write key=value"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(argument, expected, capsys):
    assert main([argument]) == 2
    message = capsys.readouterr().err
    assert expected in message
    assert "Traceback" not in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trainer: {sead: 3}", r"Did you mean trainer\.seed"),
        ("trainer.seed: 3", "nested keys"),
        ("model: smolvlm_256m", "override /model"),
        ("defaults: smoke", "defaults"),
    ],
)
def test_mistakes_in_a_recipe(tmp_path, text, expected):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=expected):
        compose(f"recipe={tmp_path}/mine.yaml")


@pytest.mark.slow
def test_a_sweep_outlives_an_error_in_the_driver(one_step, tmp_path):
    (tmp_path / "mine.py").write_text("def broken(inputs, config): return 1 / 0")
    settings = {"trainer.default_local_dir": tmp_path, "algorithm.adv_estimator": f"{tmp_path}/mine.py:broken,grpo"}
    assert main(["-m", *as_arguments({**one_step, **settings, "trainer.executor": "inline"})]) == 1
    assert (tmp_path / "1/final").exists()


def test_cfg_prints_the_resolved_job(capsys):
    assert main(["--cfg", "job", "recipe=smoke", "--resolve", "device=cpu"]) == 0
    trainer = yaml.safe_load(capsys.readouterr().out)["trainer"]
    assert (trainer["device"], trainer["default_local_dir"]) == ("cpu", "checkpoints/lookonce/smoke")


@pytest.mark.slow
def test_a_sweep_is_checked_whole_before_it_starts():
    runs = compose_runs(["model=tiny_qwen3vl,tiny_qwen25vl", "-m", "data.train_files=/甲,[/b,/c]"])
    assert [(os.path.basename(run.actor_rollout_ref.model.path), run.data.train_files) for run in runs] == [
        (model, files) for model in ("tiny_qwen3vl", "tiny_qwen25vl") for files in (["/甲"], ["/b", "/c"])
    ]
    with pytest.raises(ConfigError, match="at least 1"):
        compose_runs(["-m", f"{ROLLOUT}.n=2,0"])


@pytest.mark.slow
def test_each_run_of_a_sweep_has_its_own_folder(one_step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {"trainer.default_local_dir": "runs", "trainer.rollout_data_dir": "dumps"}
    assert (
        main(["-m", *as_arguments({**one_step, **folders, "trainer.executor": "inline", f"{ROLLOUT}.n": "2,3"})]) == 0
    )
    assert sorted(os.listdir()) == ["dumps", "runs"]
    for number, n in enumerate([2, 3]):
        assert (tmp_path / f"runs/{number}/final/config.json").exists()
        assert len(read_lines(f"dumps/{number}/1.jsonl")) == 4 * n


def test_recipe_files_leave_nothing_behind_for_later_jobs(tmp_path):
    good, bad = tmp_path / "good.yaml", tmp_path / "bad.yaml"
    good.write_text("trainer: {total_epochs: 7}")
    bad.write_text("trainer: {total_epochs: seven}")
    compose()
    packaged = ConfigStore.instance().list("recipe")

    assert compose(f"recipe={good}").trainer.total_epochs == 7
    with pytest.raises(ConfigError, match="total_epochs"):
        compose(f"recipe={bad}")
    assert ConfigStore.instance().list("recipe") == packaged


def test_a_sweep_over_a_group_that_has_no_default():
    runs = compose_runs(["-m", "rollout=native,sglang", "recipe=smoke"])
    assert [config.actor_rollout_ref.rollout.name for config in runs] == ["native", "sglang"]


PROSE = r"Date ${}^{14}C$, ${x}$, ${\rm a:b}$, ${a:b}$, \\${.5}$ and ${"


def test_a_dollar_and_brace_in_a_prompt_stay_text_also_in_the_saved_config(tmp_path, capsys):
    text = PROSE + " in ${data.max_response_length}"
    keys = ["data.system_prompt", "data.prompt_template"]
    typed = [f"{key}={{prompt}} {text}" for key in keys] + ["custom_reward_function.reward_kwargs.hint=${x}"]
    written = {
        "data": dict.fromkeys(("system_prompt", "prompt_template"), f"{{prompt}} {text}"),
        "reward": {"custom_reward_function": {"reward_kwargs": {"hint": "${x}"}}},
    }
    configs = [compose(*typed, "data.max_response_length=9")]
    for name, content in (("mine", written), ("saved", saved_config(configs[0]))):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))
        configs.append(compose(f"recipe={tmp_path}/{name}.yaml", "data.max_response_length=9"))
    for config in configs:
        assert config.data.system_prompt == config.data.prompt_template == f"{{prompt}} {PROSE} in 9"
        assert config.reward.custom_reward_function.reward_kwargs == {"hint": "${x}"}
    assert main([*typed, "device=cpu", "--cfg", "job", "--resolve"]) == 0
    assert "^{14}C$" in capsys.readouterr().out


@pytest.mark.parametrize("argument", ["data.system_prompt=${data.max_lenght}", "trainer.experiment_name=${run}"])
def test_a_misspelt_interpolation_is_refused(argument):
    with pytest.raises(ConfigError, match="not found"):
        compose(argument)


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n"])
def test_an_empty_recipe_does_not_start_the_default_job(tmp_path, content):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=r"mine\.yaml: it is empty"):
        compose(f"recipe={tmp_path}/mine.yaml")


def test_a_section_whose_keys_are_all_commented_out(tmp_path):
    (tmp_path / "mine.YAML").write_text(
        "defaults:\n  # - override /model: tiny_qwen3vl\ndata:\n  # shuffle: false\n"
        "reward:\n  timeout_s:\n  kwargs:\n    # a: 1\n"
        "actor_rollout_ref:\n  rollout:\n    # n: 2\n  actor:\n    fsdp_config:\n    optim:\n      lr: 3e-5\n",
        encoding="utf-16",  # As Windows PowerShell writes it.
    )
    config = compose(f"recipe={tmp_path}/mine.YAML")
    assert config == compose(f"{ACTOR}.optim.lr=3e-5", "reward.timeout_s=null")
