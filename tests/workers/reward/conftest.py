import pytest

KEY = "reward.custom_reward_function"


@pytest.fixture
def reward_file(tmp_path):
    def write(source, name="my reward.py"):
        (tmp_path / name).write_text(source)
        return {f"{KEY}.path": tmp_path / name}

    return write
