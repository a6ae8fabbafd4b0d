"""The page, in a real browser."""

import shutil
from dataclasses import replace

import pytest
import torch
from report_models import BATCH, WIDTH, Block, stack
from torch import nn

from ac_compile import explain
from ac_compile.plan import format_bytes
from ac_compile.report import Report

pytestmark = pytest.mark.slow
NAMES = ["<script>", "</td><img src=x onerror='window[`ran`]=1'>$rows&amp;"]
BUDGET = 400 * 1024
COLUMNS = {"module": 1, "size": 6, "peak": 7, "fate": 9}


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({name: Block() for name in (*NAMES, "plain")})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x.square().mean()


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = next(found, None) or pytest.skip("no Chromium or Chrome is on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def report(browser):
    planned = explain(Named(), torch.randn(BATCH, WIDTH), budget=BUDGET)
    plan = replace(planned.plan, notes=tuple(NAMES), tiled=tuple(NAMES))
    return Report(replace(planned._study, plan=plan), "</title><script>window.ran=1</script>")


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab, report, tmp_path):
    """Fails a test whose page asks for another file, or logs an error."""
    report.to_html(path := tmp_path / "page.html")
    heard = []

    def hear(event):
        heard.append(getattr(event, "url", event))

    for kind in (kinds := ("request", "pageerror", "console")):
        tab.on(kind, hear)
    tab.goto(path.as_uri())
    yield tab
    for kind in kinds:
        tab.remove_listener(kind, hear)
    assert heard == [path.as_uri()]


def column(page, name):
    cells = page.locator(f"tbody tr:visible td:nth-child({COLUMNS[name]})")
    return cells.evaluate_all("cells => cells.map(c => c.dataset.value ? +c.dataset.value : c.textContent)")


def test_the_users_text_stays_text(page):
    assert {f"blocks.{name}.up" for name in NAMES} <= set(column(page, "module"))
    listed = page.locator("section > ul:not(.key) li").all_text_contents()
    assert listed == NAMES * 2
    assert page.title() == page.inner_text("h1") == "</title><script>window.ran=1</script> on cpu"
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.evaluate("window.ran") is None


def test_the_table_sorts_by_value_and_by_name(page):
    page.get_by_role("button", name="Size").click()
    sizes = column(page, "size")
    assert len(set(sizes)) > 2 and sizes == sorted(sizes, reverse=True)
    page.get_by_role("button", name="Size").click()
    assert column(page, "size") == sorted(sizes)
    page.get_by_role("button", name="Fate").click()
    assert column(page, "fate") == sorted(column(page, "fate"))


def test_the_filters_combine(page):
    everything, at_peak = len(column(page, "module")), [size for size in column(page, "peak") if size]
    page.check("#at-peak")
    assert column(page, "peak") == at_peak and len(at_peak) < everything
    page.uncheck("#at-peak")
    page.fill("#search", "PLAIN")
    page.select_option("#fate", "gradient")
    assert sorted(column(page, "module")) == ["blocks.plain.down", "blocks.plain.up"]
    assert page.inner_text("#shown") == f"2 of {everything} rows"


def test_the_charts_are_drawn_to_scale(page, report):
    box = "mark => { const {y, height} = mark.getBBox(); return [y, height] }"
    (_, before), (top, after), (line, _) = (
        page.eval_on_selector(f"#memory .{mark}", box) for mark in ("before", "after", "budget")
    )
    assert after / (top + after - line) == pytest.approx(report.peak / BUDGET, abs=0.005)
    assert before > top + after - line >= after
    assert page.locator("#curve .point").count() == len(report.curve)


def test_the_rivals_stand_beside_us_with_the_line_of_python(tab, tmp_path):
    (report := explain(*stack(), budget="360KiB")).to_html(tmp_path / "page.html")
    tab.goto((tmp_path / "page.html").as_uri())
    cells = [row.get_by_role("cell").all_inner_texts() for row in tab.locator("#rivals [role=row]").all()]
    assert [(name, fits) for name, _, _, fits in cells] == [
        ("no checkpointing", "does not fit"),
        ("gradient checkpointing", "does not fit"),
        ("gradient checkpointing and a fused loss", "does not fit"),
        ("the same with offload", "does not fit"),
        ("ac_compile", "fits"),
    ]
    assert cells[-1][1:3] == [format_bytes(report.peak), f"x{report.plan.slowdown:.2f}"]
    assert tab.inner_text("#python") == 'model = ac_compile.compile(model, "360KiB")'


def test_the_hosts_memory_and_each_copy_are_drawn(tab, tmp_path):
    (report := explain(*stack(layers=24), budget="700KiB", offload="1GiB")).to_html(tmp_path / "page.html")
    tab.goto((tmp_path / "page.html").as_uri())
    titles = tab.locator("#host .copy title").all_text_contents()
    assert len(titles) >= 20 and sum("to the host" in each for each in titles) == len(titles) // 2
    assert f"in use {format_bytes(report.host)}" in tab.inner_text("body") and "offload=" in tab.inner_text(
        "#python"
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_colour_scheme(page, scheme):
    page.emulate_media(color_scheme=scheme)
    green = "name => +getComputedStyle(document.body)[name].match(/\\d+/g)[1]"
    paper, ink = (page.evaluate(green, name) for name in ("backgroundColor", "color"))
    assert (paper - ink if scheme == "light" else ink - paper) > 180


def test_a_notebook_gets_the_working_page_in_a_frame(tab, report):
    tab.goto("about:blank")
    tab.set_content(f"<h1>notebook</h1>{report._repr_html_()}")
    frame = tab.frame_locator("iframe")
    frame.locator("#search").fill("<script>")
    assert {name.rpartition(">")[0] for name in column(frame, "module")} == {"blocks.<script"}
    assert tab.locator("table").count() == 0
