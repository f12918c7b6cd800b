import pytest

from conf.errors import ConfigError, ResourceUnavailable
from conf.text_setting import text_or_file


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my prompts").mkdir()


@pytest.mark.parametrize("name", ["system.md", "system.txt", "SYSTEM", "my prompts/a b.jinja", "提示.TXT"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_existing_file_gives_its_text_whatever_its_name(tmp_path, name, encoding):
    (tmp_path / name).write_bytes("Be brief.\r\n简短。".encode(encoding))
    assert text_or_file(name, "key") == "Be brief.\n简短。"


@pytest.mark.parametrize(
    "text",
    [
        "Answer as in notes.txt",
        "Write to out/a.md",
        "/no_think",
        "先思考。再写入a.txt",
        "a\nb.txt",
        "x" * 5000,
        "Think.",
    ],
    ids=lambda text: text[:20],
)
def test_a_sentence_is_text(text):
    assert text_or_file(text, "key") == text


@pytest.mark.parametrize("name", ["sytem.txt", "prompts/system.md", "./system", "/data/system", "my prompts/a b.txt"])
def test_a_path_that_names_no_file_is_refused(name):
    with pytest.raises(ResourceUnavailable, match=f"Cannot read key={name}"):
        text_or_file(name, "key")


@pytest.mark.parametrize("content", [b"", b"\x89PNG\0", b"Hi there\0", "café".encode("cp1252")])
def test_a_file_that_is_empty_or_not_utf8_is_refused(tmp_path, content):
    (tmp_path / "system.txt").write_bytes(content)
    with pytest.raises(ConfigError, match="Name a UTF-8 file"):
        text_or_file("system.txt", "key")
