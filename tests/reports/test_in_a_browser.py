"""The pages of real runs, in Chromium."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.report import write_run
from tests.reports.browser import chromium, show
from tests.reports.runs import LOG, Page, as_real, records

MARKUP = "</pre></title></svg><img/src=//127.0.0.1:9/x><script>document.title=1</script>&amp;'{{7*7}}" + "x" * 80
# What sticks out of the window, with every part unfolded.
OVERFLOWING = """
document.querySelectorAll("details").forEach(part => part.open = true);
const outside = box => box.width && (box.left < -0.5 || box.right > innerWidth + 0.5);
const found = [...document.body.querySelectorAll("*")].filter(one => outside(one.getBoundingClientRect()));
return [document.documentElement.scrollWidth - innerWidth, found.map(one => one.outerHTML.slice(0, 80))];
"""
# For each piece of text: its colour, and that of the nearest background behind it.
COLOURS = """
const behind = one => (colour => colour == "rgba(0, 0, 0, 0)" ? behind(one.parentElement) : colour)
    (getComputedStyle(one).backgroundColor);
const texts = [...document.querySelectorAll("p, li, td, th, h1, h2, pre, .tag, dt, text")];
return texts.map(one => [getComputedStyle(one)[one.tagName == "text" ? "fill" : "color"], behind(one)]);
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def pages(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    write_run(folder / "large", steps=2000, ranks=64, incidents=200)
    marked = as_real(runs / "stuck", folder / "<i>run")
    host = records(marked / "llmft-strikes.jsonl")[0]["host"]
    for log in marked.iterdir():
        text = log.read_text().replace(json.dumps(host), json.dumps(MARKUP))
        log.write_text(text.replace("blocks.1", MARKUP).replace('"cpu"', json.dumps(MARKUP)))
    assert MARKUP in (marked / LOG).read_text()
    sources = {"drill": runs / "repaired", "markup": marked, "large": folder / "large"}
    sources["released"] = Path(__file__).parents[1] / "released/0.2.0/lightning"
    return {name: Page(run, folder / f"{name}.html").path for name, run in sources.items()}


def luminance(colour):
    shares = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize(
    ("width", "scheme"), [(360, "dark"), pytest.param(780, "light", marks=pytest.mark.slow), (1400, "light")]
)
@pytest.mark.parametrize("name", ["drill", "markup", "large", "released"])
def test_the_page_fits_and_loads_nothing(browser, pages, name, width, scheme):
    asked, complaints = show(browser, pages[name], width, scheme)
    assert [url for url in asked if not url.startswith("data:")] == [pages[name].as_uri()]
    assert complaints == []
    assert browser.execute_script(OVERFLOWING) == [0, []]


@pytest.mark.parametrize(
    ("scheme", "media", "is_dark"), [("light", "screen", False), ("dark", "screen", True), ("dark", "print", False)]
)
def test_text_is_legible(browser, pages, scheme, media, is_dark):
    for name in ("drill", "large"):
        show(browser, pages[name], 1400, scheme, media)
        pairs = {(luminance(text), luminance(behind)) for text, behind in browser.execute_script(COLOURS)}
        assert {behind < text for text, behind in pairs} == {is_dark}
        assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5


def test_names_with_markup_stay_text(browser, pages):
    show(browser, pages["markup"], 1400)
    assert browser.execute_script("return document.querySelectorAll('img, script, i').length") == 0
    assert "<i>run" in browser.title
    for part in ("trust", "hardware", "map", "devices", "incidents", "provider"):
        assert MARKUP in browser.execute_script(f"return document.getElementById('{part}').textContent"), part


def test_the_policy_would_stop_what_escaping_had_missed(browser, pages):
    Path("own.css").write_text("body { display: none }")
    planted = "<script>document.title = 'ran'</script><link rel=stylesheet href=own.css></body>"
    Path("planted.html").write_text(pages["drill"].read_text("utf-8").replace("</body>", planted), "utf-8")
    _, complaints = show(browser, Path("planted.html"), 1400)
    assert browser.title != "ran" and sum("Content Security Policy" in one["message"] for one in complaints) == 2


def test_one_click_selects_the_providers_text(browser, pages):
    show(browser, pages["large"], 1400)
    (letter := browser.find_element("css selector", "pre")).click()
    assert browser.execute_script("return getSelection().toString()").strip() == letter.text
    assert letter.text.startswith("Subject: Silent data corruption on host node0")
