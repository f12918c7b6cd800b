import re
import shutil
import subprocess

import pytest
from PIL import Image

BROWSER = shutil.which("chromium-headless-shell") or shutil.which("chromium")
SCRIPT = "<script>document.documentElement.dataset.ran = 1</script>"
MARKUP = f"\"'></title></style></svg>{SCRIPT}<img src=x onerror=document.documentElement.dataset.ran=1>{{{{ 7 }}}}<!--"
SHORT = '"><i id=own>'  # For names, which are shortened or cannot hold a slash.
UNPRINTABLE = "\ud83d\x00\x1b[2J\u202e"
needs_browser = pytest.mark.skipif(not BROWSER, reason="needs Chromium")


@pytest.fixture
def pages(write_run, report, group, tmp_path):
    """A report and a comparison, with markup in each place that a model or a user fills."""
    text = MARKUP + UNPRINTABLE
    sample = group((text, 1), prompt=text, answer=text)
    sample["pictures"].append('x" onerror="document.documentElement.dataset.ran=1')
    first = write_run(
        SHORT,
        scores={4: {SHORT + UNPRINTABLE: [1, 0]}},
        config={"data.system_prompt": text, "reward.kwargs": {text: text}, "algorithm.adv_estimator": text},
        manifest={"commit": text, "model.path": text, "resumed_from": text, "hardware.devices": [text]},
        file=text,
        samples={4: [sample]},
    )
    report(first)
    printed = report(first, write_run("plain", scores={4: [0, 0]}))
    assert "\x1b" not in printed and "within noise" in printed
    return first / "report.html", tmp_path / "comparison.html"


def assert_inert(page):
    assert not page.all("script") and not page.all("i")
    attributes = [(name, value) for _, own in page.elements for name, value in own.items()]
    assert not [name for name, _ in attributes if name.startswith(("on", "data-")) or name == "href"]
    assert all(value.startswith("data:image/jpeg;base64,") for name, value in attributes if name == "src")
    assert SCRIPT in page.text and f"{SHORT}\ufffd\u2400\u241b[2J\ufffd" in page.text


def browse(file, *options):
    offline = ("--disable-background-networking", "--disable-component-update", "--no-proxy-server")
    words = [BROWSER, "--headless", "--no-sandbox", *offline, "--host-resolver-rules=MAP * ~NOTFOUND"]
    words += [f"--user-data-dir={file.parent}/browser", "--enable-logging=stderr", *options, file.as_uri()]
    return subprocess.run(words, capture_output=True, encoding="utf-8", timeout=120, check=True)


def test_markup_is_escaped(pages, parse):
    for file in pages:
        assert_inert(parse(file.read_text(encoding="utf-8")))


@pytest.mark.slow
@needs_browser
def test_a_browser_shows_the_script_as_text_beside_the_picture(pages, parse, tmp_path):
    for file in pages:
        result = browse(file, "--dump-dom")
        assert_inert(parse(result.stdout))
        assert "CONSOLE" not in result.stderr  # The policy had nothing to block, and no shape was malformed.
    browse(pages[0], f"--screenshot={tmp_path}/seen.png", "--window-size=1280,1600")
    colours = Image.open(tmp_path / "seen.png").convert("RGB").getcolors(2**24)
    assert sum(count for count, (red, green, blue) in colours if min(red, blue) > 240 and green < 20) > 5000


@pytest.mark.slow
@needs_browser
def test_escaping_and_the_policy_each_suffice(pages, parse, tmp_path):
    html, variant = pages[0].read_text(encoding="utf-8"), tmp_path / "variant.html"
    unescaped = html.replace("</main>", f"{SCRIPT}</main>")

    def runs(html, has_policy):
        variant.write_text(html if has_policy else re.sub("<meta http-equiv.*", "", html), encoding="utf-8")
        return "data-ran" in parse(browse(variant, "--dump-dom").stdout).all("html")[0]

    assert not runs(html, has_policy=False)
    assert not runs(unescaped, has_policy=True)
    assert runs(unescaped, has_policy=False)
