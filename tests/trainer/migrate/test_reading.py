"""The forms that a file may take, and what must never come out of one."""

import subprocess
import sys

import pytest

from tests.support.runs import ACTOR, MODEL, ROLLOUT
from tests.support.workloads import WORKLOADS, settings_of

SWIFT = (WORKLOADS / "ui_qwen25vl_72b_lora.swift.args").read_text()
VARIABLES, FLAGS = SWIFT.splitlines()[:2], SWIFT.splitlines()[2:]
CONTINUED = " \\\n    "
FORMS = {
    "windows": b"\xef\xbb\xbf" + CONTINUED.join([*VARIABLES, "swift rlhf", *FLAGS]).replace("\n", "\r\n").encode(),
    "space after the backslash": " \\ \n".join([*VARIABLES, "swift rlhf", *FLAGS]),
    "pasted onto one line": " \\ ".join([*VARIABLES, "swift rlhf", *FLAGS]),
    "no space before the backslash": "\n".join(VARIABLES) + "\nswift rlhf " + "\\\n".join(FLAGS),
    "equals": "\n".join(VARIABLES + [flag.replace(" ", "=", 1) for flag in FLAGS]),
    "quotes": "\n".join(
        VARIABLES + [name + "".join(f' "{own}"' for own in rest) for name, *rest in map(str.split, FLAGS)]
    ),
    "comments": "# it's a job\n" + "".join(f"{line}  # --beta 9\n" for line in SWIFT.splitlines()),
    "a flag commented out": CONTINUED.join([*VARIABLES, "swift rlhf", FLAGS[0], "# --beta 9", *FLAGS[1:]]),
    "a comment in backticks": CONTINUED.join([*VARIABLES, "swift rlhf", FLAGS[0], "`# the model`", *FLAGS[1:]]),
    "text used as an array": "\n".join([*VARIABLES, f'A="{" ".join(FLAGS)}"; B=""', "swift rlhf ${A[@]} ${B[@]}"]),
    "an array that may be empty": "\n".join([*VARIABLES, "A=(", *FLAGS, ")", 'swift rlhf ${A[@]+"${A[@]}"}']),
    "other assignments": f"""readonly {VARIABLES[0]}
: "${{GPUS:=8}}"
NPROC_PER_NODE=${{GPUS:?set it}} swift rlhf {" ".join(FLAGS)}""",
    "arrays alone": "\n".join([*VARIABLES, "A=(", *FLAGS[:9], ")", "A+=(", *FLAGS[9:20], ") ; B=(", *FLAGS[20:], ")"]),
    "torchrun": f"export {VARIABLES[0]}\ntorchrun --nproc_per_node=8 swift/cli/rlhf.py {' '.join(FLAGS)}",
    "script": f"""#!/bin/bash
set -ex
cat <<EOF > notes.txt
it's --beta 9
EOF
gpus=8; beta=7
export {VARIABLES[0]}
swift rollout --model other/model --temperature 0 &
NPROC_PER_NODE=${{gpus}} nohup swift rlhf {CONTINUED.join(FLAGS)} "$@" > train.log 2>&1 &
""",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_overrides(migrate, form):
    assert migrate("swift", FORMS[form]).lines == migrate("swift", SWIFT).lines


def test_a_ray_launch_script(migrate):
    output = migrate(
        "slime",
        r"""
NAME=${MODEL_NAME:-"Qwen3-VL-4B-Instruct"}
LINKS=$(nvidia-smi topo -m | grep -o 'NV[0-9]*' | wc -l)
source "$(dirname "$0")/models.sh"
KEYS='{"image": "pictures"}'
STEPS="--num-rollout 7 --rollout-batch-size 4"
UNUSED=(--lr 5)
if [ "$BACKEND" = "megatron" ]; then
    BACKEND_ARGS=(--train-backend megatron)
else
    BACKEND_ARGS=(
        --train-backend fsdp  # Not (yet) the default.
    )
fi
ray start --head --num-gpus 8
ray job submit --address="http://127.0.0.1:8265" \
   --runtime-env-json="{
     \"env_vars\": {\"NCCL_NVLS_ENABLE\": \"${LINKS}\"}
   }" \
   -- python3 train.py \
   --hf-checkpoint /models/${NAME} --multimodal-keys "${KEYS}" $STEPS --colocate \
   ${MODEL_ARGS[@]} "${BACKEND_ARGS[@]}" --rollout-temperature 0.5 | tee log
""",
    )
    expected = {"model": "qwen3vl_4b", f"{MODEL}.path": "/models/Qwen3-VL-4B-Instruct", "strategy": "fsdp2"}
    expected |= {"data.image_key": "pictures", "trainer.total_training_steps": "7", f"{ACTOR}.optim.lr": "1e-06"}
    assert output.overrides.items() >= expected.items()
    for note in (
        "$MODEL_ARGS (line 22) is not set",
        "$BACKEND_ARGS is set more than once",
        "$UNUSED (line 7) is not carried over",
        "--runtime-env-json (line 17) is dropped",
        "on these lines: 4, 8, 15.",
    ):
        assert note in output.notes


def test_an_unset_variable_is_read_when_the_overrides_are_used(migrate, monkeypatch):
    monkeypatch.setenv("DATA", "/early")
    output = migrate("slime", "--prompt-data $DATA/a.jsonl --actor-num-gpus-per-node ${GPUS} $MORE_FLAGS")
    assert "$DATA has no value" in output.notes
    assert "/early" not in "".join(output.lines)
    monkeypatch.setenv("DATA", "/late")
    monkeypatch.setenv("GPUS", "4")
    settings = settings_of(*output.lines)
    assert (settings["data.train_files"], settings["trainer.n_gpus_per_node"]) == (["/late/a.jsonl"], 4)


def test_text_reaches_the_config_as_the_tool_would_get_it(migrate):
    text = r"""NPROC_PER_NODE=8
    --system 'Cost: ${x}, "#1" = [a, b]; 答案 in \boxed{}'"'s \$5 \\" --run_name 007
    --dataset '/数据 1,2.json#5' /it\'s.json
    """
    settings = settings_of(*migrate("swift", text).lines)
    assert settings["data.system_prompt"] == 'Cost: ${x}, "#1" = [a, b]; 答案 in \\boxed{}\'s $5 \\'
    assert settings["trainer.experiment_name"] == "007"
    assert settings["data.train_files"] == ["/数据 1,2.json#5", "/it's.json"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"'\${oc.env:HOME}'", r"\${oc.env:HOME}"),
        ("'$''{oc.env:HOME}'", "${oc.env:HOME}"),
        (r'"\\\${oc.env:HOME}"', r"\${oc.env:HOME}"),
        (r"'\frac{\${x}}{2}'", r"\frac{\${x}}{2}"),
        (r'"a\\$WHO"', r"a\me"),
    ],
)
def test_only_unset_variables_are_interpolated(migrate, monkeypatch, typed, meant):
    monkeypatch.setenv("WHO", "me")
    output = migrate("swift", f"NPROC_PER_NODE=8\n--system {typed}")
    assert settings_of(*output.lines)["data.system_prompt"] == meant
    assert "$HOME" not in output.notes


def test_a_system_prompt_keeps_its_line_breaks_and_links(migrate):
    output = migrate("swift", "NPROC_PER_NODE=8\n--system 'See http://127.0.0.1/?q=1\\\n\nThen:\\n${x}\n'")
    assert settings_of(*output.lines)["data.system_prompt"] == "See http://127.0.0.1/?q=1\\\n\nThen:\n${x}\n"


def test_arithmetic_and_plain_commands_are_worked_out(migrate):
    output = migrate(
        "slime",
        """GPUS=${GPUS:-8}; OWN=2; REST=$((GPUS - ${OWN} * (7 / 4)))
        HEAD="${HEAD:-${FIRST:-$(hostname -I | awk '{print $1}')}}"
        python train.py --rollout-num-gpus $REST --update-weight-buffer-size $(( 1024 * 1024 * 3 ))
        --sglang-cuda-graph-bs 1 $(seq 16 8 32) --num-rollout $(expr 16 / $OWN) --save $(basename "/a/$GPUS-b")""",
    )
    expected = {"n_gpus_per_node": "6", "checkpoint_engine.update_weights_bucket_megabytes": "3.0"}
    expected = {f"{ROLLOUT}.{key}": value for key, value in expected.items()}
    expected |= {f"{ROLLOUT}.cudagraph_capture_sizes": "[1,16,24,32]", "trainer.total_training_steps": "8"}
    assert output.overrides.items() >= (expected | {"trainer.default_local_dir": "8-b"}).items()


@pytest.mark.parametrize("value", ["$(nproc)", "$((1 / 0))", "$((9 ** 9 ** 9))", "$((UNSET + 1))", "$(seq 1 $(nproc))"])
def test_a_value_that_needs_a_shell_stops_only_a_flag_that_matters(migrate, value):
    assert "bs (line 1) is dropped" in migrate("slime", f"--lr 1e-6 --sglang-cuda-graph-bs 1 {value}").notes
    assert "only a running shell" in migrate("slime", f"--lr {value}", status=2).notes


def test_the_user_chooses_a_job_and_gives_its_variables(migrate):
    text = "MAX_PIXELS=784 NPROC_PER_NODE=8 swift rlhf --beta 1\nNPROC_PER_NODE=$GPUS swift rlhf --beta 2"
    first, second = (migrate("swift", text, options=["--job", job, "--var", "GPUS=16"]).overrides for job in "12")
    keys = ("trainer.n_gpus_per_node", f"{ACTOR}.kl_loss_coef", "data.max_pixels")
    assert [[job.get(key) for key in keys] for job in (first, second)] == [["8", "1.0", "784"], ["16", "2.0", None]]
    assert "no job 3" in migrate("swift", text, status=2, options=["--job", "3"]).notes


def test_flags_that_depend_on_a_variable(migrate):
    text = '--lr 1e-5 ${WANDB_API_KEY:+--use-wandb --wandb-key "${WANDB_API_KEY}"}'
    unset, given = migrate("slime", text), migrate("slime", f"WANDB_API_KEY=hush\n{text}")
    assert (unset.overrides["trainer.logger"], given.overrides["trainer.logger"]) == ("[console]", "[console,wandb]")
    assert "$WANDB_API_KEY (line 1) is not set" in unset.notes
    assert "hush" not in "".join([*given.lines, given.notes])


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("s3://me:hu/sh@bucket/a.json", "s3://bucket/a.json"),
        ("https://127.0.0.1/a.json#token=hush", "https://127.0.0.1/a.json"),
        ("me:hush@127.0.0.1:8080", "127.0.0.1:8080"),
        ("https://127.0.0.1:8080/a@train#100", "https://127.0.0.1:8080/a@train#100"),
    ],
)
def test_a_url_loses_only_its_credentials(migrate, typed, kept):
    assert migrate("slime", f"--prompt-data '{typed}'").overrides["data.train_files"] == f"'{kept}'"


def test_nothing_is_run(migrate, tmp_path):
    touch = f"touch {tmp_path}/ran"
    output = migrate("slime", f"{touch}\nWHERE=$({touch})\n--wandb-dir `{touch}` --save $WHERE/out; {touch}")
    assert output.overrides["trainer.default_local_dir"] == "'${oc.env:WHERE}/out'"
    assert "only a running shell" in migrate("slime", f'--save "out/$({touch})"', status=2).notes
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("--lr hush", 2), ("--lr 1 hush", 2), ("--x 'hush", 2), ("--new-flag=hush hush '--other hush'", 2)],
)
def test_no_credential_is_printed(migrate, ending, status):
    output = migrate(
        "slime",
        f"""export WANDB_API_KEY=hush HF_TOKEN=${{HF_TOKEN:-hush}}
        ODD_NAME=hush
        wandb login hush
        ray job submit --runtime-env-json='{{"env_vars": {{"A": "hush"}}}}' -- python train.py --wandb-key hush
        --wandb-key=hush --sglang-api-key hush --save run-$HF_TOKEN
        --wandb-host https://me:hush@127.0.0.1/wandb?token=hush --wandb-project ${{MY_SECRET:-hush}} {ending}""",
        status,
    )
    assert "hush" not in "".join([*output.lines, output.notes])
    assert status or output.overrides["trainer.wandb.host"] == "'https://127.0.0.1/wandb'"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no flag"),
        ("swift infer --model a/b", "has no flag"),
        ("data.train_batch_size=8", "has no flag"),
        ("--model a/b\n--system 'Be brief.\n--beta 0", "Line 2 opens a quote"),
        ("--model ${NAME", "Line 1 opens a quote or a brace"),
        ("NPROC_PER_NODE=8\n--system $'Be\\tbrief.'", "only a running shell"),
        ("ARGS=(\n--model a/b", "Line 1 opens an array"),
        ("swift rlhf --beta 0\nswift rlhf --beta 1", "Lines 1 and 2 each start a job"),
        ("NPROC_PER_NODE=$GPUS\n--beta 0", "needs $GPUS. Give it a plain value"),
        ("--model é/b".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(migrate, content, cause):
    assert cause in migrate("swift", content, status=2).notes


def test_the_command(tmp_path):
    def run(file):
        words = [sys.executable, "-m", "trainer.migrate", "swift", file]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    done, refused = run(WORKLOADS / "ui_qwen25vl_72b_lora.swift.args"), run(tmp_path / "absent")
    assert (done.returncode, refused.returncode) == (0, 2)
    assert "data.train_batch_size=2" in done.stdout.splitlines()
    assert "--move_model_batches" in done.stderr
    assert refused.stderr.startswith("Refused: Cannot read")
