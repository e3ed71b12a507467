import json
import math
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from tosaic import InvalidInput
from tosaic.report import Layer, Report

REPORT = Report(
    target="ethos-u55-128",
    precision="int8",
    cycles=1_010_099,
    seconds=0.00202,
    macs=5_000_000,
    sram_bytes=3072,
    flash_bytes=3 << 20,
    sqnr_db={"logits": 31.25, "index": math.inf},
    layers=(
        Layer("block.2", "Conv2d", cycles=1_000_000, sqnr_db=math.inf, error_share=0.0),
        Layer("block.10", "Linear", cycles=99, sqnr_db=9.5, error_share=0.9, advice="widen it"),
        Layer("head", "Softmax", cycles=9_000, sqnr_db=None, error_share=0.0),
        Layer("block.1", "Linear", cycles=1_000, sqnr_db=40.0, error_share=0.1),
    ),
    warnings=("head saturates",),
    notes=("4 samples",),
)
WORST_FIRST = ["block.10", "block.1", "block.2", "head"]
MARKUP = """</title></script>"'><img src=x onerror="document.title='ran'">&amp;{{ 7 }}"""


@pytest.mark.parametrize("report", [REPORT, Report(), Report(sqnr_db={"y": -math.inf})])
def test_json_is_strict_and_reads_back(report):
    json.loads(report.to_json(), parse_constant=pytest.fail)
    assert Report.from_json(report.to_json()) == report


def test_fields_of_a_later_release_are_skipped():
    text = '{"cycles": 3, "joules": 1, "layers": [{"module": "a", "joules": 1}]}'
    assert Report.from_json(text) == Report(cycles=3, layers=(Layer("a"),))


@pytest.mark.parametrize("text", ["", "[]", '{"cycles": "many"}', '{"layers": [3]}', b"\xff"])
def test_damaged_json_is_refused(text):
    with pytest.raises(InvalidInput, match="damaged"):
        Report.from_json(text)


def test_text_gives_the_totals_then_the_worst_layers():
    text = str(replace(REPORT, sram_limit=2048))
    expected = ["1,010,099", "2.02 ms", "1.0 KiB over 2.0 KiB", "3.0 MiB", "31.2 dB", "exact"]
    expected += ["block.10", "widen it", "block.1 ", "block.2", "4 samples", "head saturates"]
    positions = [text.index(part) for part in expected]
    assert positions == sorted(positions)


def test_text_for_a_target_without_an_npu_has_no_cycles():
    text = str(Report("TOSA-1.0+INT", "int8", layers=(Layer("a", error_share=1.0),)))
    assert "100% of the error" in text
    assert "cycles" not in text.lower()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file, and fails on any error in the page or request for another file."""
    page, faults, file = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))

    def show(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert not faults


def rows(page):
    return page.locator("tbody tr:visible .name").all_inner_texts()


@pytest.mark.parametrize(
    ("clicks", "expected"),
    [
        ([], WORST_FIRST),
        (["Cycles"], ["block.2", "head", "block.1", "block.10"]),
        (["Cycles", "Cycles"], ["block.10", "block.1", "head", "block.2"]),
        (["Module"], ["block.1", "block.2", "block.10", "head"]),
        (["SQNR"], ["block.10", "block.1", "block.2", "head"]),
        (["SQNR", "SQNR"], ["block.2", "block.1", "block.10", "head"]),
        (["#"], ["block.2", "block.10", "head", "block.1"]),
    ],
)
def test_table_sorts(show, clicks, expected):
    page = show(REPORT.to_html())
    for title in clicks:
        page.locator("th", has_text=title).click()
    assert rows(page) == expected


def test_table_filters_and_a_plot_leads_back_to_its_row(show):
    page = show(REPORT.to_html())
    page.fill("input", "LINEAR")
    assert rows(page) == ["block.10", "block.1"]
    page.locator("figure.cycles button").first.click()
    assert page.locator("tr.chosen:visible .name").all_inner_texts() == ["block.2"]


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, ["Fit not checked"]),
        ({"sram_limit": 3072}, ["Fits"]),
        ({"sram_limit": 3071}, ["Does not fit"]),
        ({"sram_limit": 3072, "flash_limit": 1 << 20}, ["Does not fit"]),
        ({"sram_bytes": None, "flash_bytes": None, "cycles": None, "layers": ()}, []),
    ],
)
def test_page_says_whether_the_model_fits(show, changes, verdict):
    page = show(replace(REPORT, **changes).to_html())
    assert page.locator("#fit b").all_inner_texts() == verdict


@pytest.mark.parametrize("in_notebook", [False, True])
def test_markup_in_names_stays_text(show, in_notebook):
    layer = Layer(MARKUP, MARKUP, MARKUP, MARKUP, cycles=1, error_share=0.1, advice=MARKUP)
    lists = dict.fromkeys(["warnings", "notes", "host_ops"], (MARKUP,))
    report = Report(MARKUP, MARKUP, sqnr_db={MARKUP: 1.0}, layers=(layer,) * 6, **lists)
    page = show(report._repr_html_() if in_notebook else report.to_html()).frames[-1]
    assert rows(page) == [MARKUP] * 6
    assert page.locator("img").count() == 0


def test_two_reports_in_a_notebook_leave_it_and_each_other_alone(show):
    page = show("<meta charset=utf-8><h1>Notebook</h1>" + REPORT._repr_html_() * 2)
    _, first, second = page.frames
    first.locator("th", has_text="Cycles").click()
    assert rows(first) != rows(second) == WORST_FIRST
    assert page.locator("h1").evaluate("h1 => getComputedStyle(h1).fontSize") == "32px"


@pytest.mark.parametrize("width", [380, 800, 1280])
def test_many_layers_with_long_names_stay_within_the_window(show, width):
    layers = [Layer("encoder." * 20 + str(i), cycles=i, advice="a" * 200) for i in range(300)]
    page = show(replace(REPORT, layers=tuple(layers)).to_html())
    page.set_viewport_size({"width": width, "height": 800})
    assert page.locator("figure.cycles svg path").count() == 300
    assert page.evaluate("document.documentElement.scrollWidth") <= width
