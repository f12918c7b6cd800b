"""The commands, and the processes that they start, in a folder that has packages with LookOnce's names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import Run, lookonce
from workers.own_packages import module_command

ROOT = Path(__file__).parents[2]
LAYOUTS = {
    "folders": ["conf/ppo.yaml", "recipe/dapo/run.sh", "workers/notes.txt"],
    "packages": ["conf/__init__.py", "recipe/__init__.py", "workers/__init__.py"],
    "modules": ["conf.py", "recipe.py", "workers.py"],
}
IMPORTS = (
    "import conf.errors, recipe.smoke.reward, workers.output; print(conf.__file__, recipe.__file__, workers.__file__)"
)


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("raise SystemExit('This is the user\\'s own.')")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_driver_and_a_child_get_our_packages_and_the_users_other_modules(tmp_path, layout):
    fill(tmp_path, LAYOUTS[layout])
    (tmp_path / "users_module.py").write_text(IMPORTS)
    for words in ([sys.executable, "-c", "import trainer, users_module"], module_command("users_module")):
        result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert result.stdout.split() == [f"{ROOT}/{name}/__init__.py" for name in ("conf", "recipe", "workers")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plan", "export", "report", "migrate"])
def test_each_command_starts(tmp_path, name):
    fill(tmp_path, LAYOUTS["packages"])
    words = [sys.executable, "-m", f"trainer.{name}", "--help"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and f"python -m trainer.{name}" in result.stdout, result.stderr


@pytest.mark.parametrize("own", ["trainer/notes.txt", "trainer/__init__.py", "trainer.py"])
def test_lookonce_and_its_children_get_our_trainer_and_the_users_modules(tmp_path, own):
    fill(tmp_path, [own, *LAYOUTS["packages"]])
    (tmp_path / "recipe/mine.py").touch()
    (tmp_path / "users_module.py").write_text("import recipe.mine, trainer.cli; print(trainer.__file__)")
    script = "from conf.commands import COMMANDS, Command; COMMANDS['mine'] = Command('users_module', '')"
    for words in ([*lookonce(tmp_path, script), "mine"], module_command("users_module")):
        result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert result.stdout == f"{ROOT}/trainer/__init__.py\n", result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["folders", "packages"])
@pytest.mark.parametrize("form", ["module", "lookonce"])
def test_a_run_under_ray_with_a_reward_from_the_users_recipe_folder(tmp_path, form, layout):
    fill(tmp_path, LAYOUTS[layout])
    (hooks := tmp_path / "hooks").mkdir()  # Ray calls a hook before it adds the working folder to the path.
    words, paths = [*lookonce(tmp_path), "train"], [str(hooks), *filter(None, [os.environ.get("PYTHONPATH")])]
    if form == "module":
        words, paths = [sys.executable, "-m", "trainer.main_ppo"], [".", *paths]
    else:
        fill(tmp_path, [{"folders": "trainer/notes.txt", "packages": "trainer/__init__.py"}[layout]])
    (tmp_path / "recipe/mine.py").write_text("def compute_score(**_):\n    return 0.25")
    (hooks / "hook.py").write_text("import os\ndef set_up():\n    open(f'{os.getpid()}.hooked', 'w').close()")
    arguments = ["recipe=smoke", "reward.custom_reward_function.path=pkg://recipe.mine", "reward.num_workers=1"]
    arguments += [
        "ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=hook.set_up",
        "trainer.logger=[tensorboard]",
    ]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run([*words, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and "own." not in result.stderr, result.stderr
    run = Run(tmp_path / "checkpoints/lookonce/smoke")
    assert run.metrics[-1]["critic/score/mean"] == 0.25 and list(run.folder.glob("trackers/tensorboard/*/*"))
    workers = json.loads((run.folder / "manifest.json").read_text())["workers"]
    assert (tmp_path / f"{next(worker['pid'] for worker in workers if worker['role'] == 'actor')}.hooked").exists()
