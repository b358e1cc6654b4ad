import json
import shutil

import pytest

pytestmark = pytest.mark.slow

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def report(project, browser):
    """Opens the report of some runs. It may log no error, and ask for nothing but itself."""
    page, trouble = browser.new_page(offline=True), []
    address = (project.path / "out" / "report.html").as_uri()
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda r: r.url.startswith((address, "data:")) or trouble.append(r.url))

    def open_page(*runs):
        project.run("report", *runs, "--rows", "-o", "out/report.html")
        page.goto(address)
        return page

    yield open_page
    page.close()
    assert trouble == []


def traces(page, selector):
    return page.locator(selector).first.evaluate("chart => chart.data")


def test_one_run(project, runs, report):
    page = report("slow")
    rows = [row for row in project.rows(runs["slow"]) if "val/loss" in row]
    [curve] = [trace for trace in traces(page, "#curves .chart") if trace["name"] == "val/loss"]
    assert curve["x"] == [row["step"] for row in rows]
    assert curve["y"] == pytest.approx([row["val/loss"] for row in rows], rel=1e-5)
    assert page.locator("#curves .chart").first.locator(".scatterlayer .js-line").count() == 2
    counts = project.read_json(runs["slow"] / "artefacts/val/confusion_matrix.json")["rows"]
    drawn = page.locator(".matrix").first.locator(".heatmap-label").all_text_contents()
    assert sorted(map(int, filter(None, drawn))) == sorted(n for row in counts for n in row if n)
    widths = page.locator(".gallery img").evaluate_all("all => all.map(i => i.naturalWidth)")
    assert widths
    assert all(widths)


def test_several_runs_sort_and_open(project, runs, report):
    page = report("slow", "deep", "fast")
    names = page.locator("#leaderboard td.name")
    assert names.all_text_contents() == ["fast", "slow", "deep"]
    page.click("#leaderboard button:text-is('steps')")
    assert names.all_text_contents() == ["deep", "slow", "fast"]  # 2, 120, 135: not as text.
    for _ in range(2):  # Runs without a value stay last, either way.
        page.click("#leaderboard th:has-text('test/accuracy')")
        assert names.all_text_contents()[0] == "slow"
    page.click(".legend button:has-text('slow')")
    assert [trace["visible"] for trace in traces(page, "#curves .chart")] == [True, False, True]
    page.click(".tabs button:has-text('slow')")
    assert page.locator("article:visible .matrix .heatmaplayer image").count() == 2
    page.click(".tabs button:has-text('deep')")
    tree = page.locator("article:visible .tree")
    parameters = project.read_json(runs["deep"] / "graph.json")["parameters"]
    assert f"{parameters:,}" in tree.locator("summary").first.text_content()
    tree.get_by_text("expand all").click()
    assert tree.locator(".row:visible").count() == tree.locator(".row").count() > 10
    tree.locator("summary").first.click()
    assert tree.locator(".row:visible").count() == 2


def test_a_sweep_has_the_metric_against_its_parameter(project, runs, report):
    page = report("grid")
    trials = project.read_json("runs/grid/sweep.json")["trials"]
    _, others, best = traces(page, ".sweep .chart")
    points = zip(others["x"] + best["x"], others["y"] + best["y"], strict=True)
    assert dict(points) == {trial["params"]["optimizer.lr"]: trial["value"] for trial in trials}
    assert best["y"] == [min(trial["value"] for trial in trials)]
    page.click(".sweep th:has-text('optimizer.lr')")
    assert page.locator(".sweep td.setting").all_text_contents() == ["0.0001", "0.001", "0.01"]


def test_users_text_stays_text(runs, hostile, report):
    page = report(runs["slow"], "fast", "--title", hostile)
    page.locator(".tabs button").last.click()
    shown = hostile.replace("\x1b", "\\x1b")
    assert page.title() == shown
    for selector in ("td.name", ".legend button", ".tabs button", ".notice pre", ".ytick text"):
        assert shown in page.locator(selector).all_text_contents(), selector
    page.locator("#curves .chart").first.hover()
    page.wait_for_selector(".hoverlayer .legendtext")
    assert shown in " ".join(page.locator(".hoverlayer .legendtext").all_text_contents())
    assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("window.hit") is None


def test_another_file_is_not_overwritten(project, runs):
    metrics = runs["slow"] / "metrics.jsonl"
    before = metrics.read_bytes()
    assert "no HTML file" in project.run("report", "slow", "-o", metrics, code=2).err
    assert metrics.read_bytes() == before


def test_a_table_that_says_it_has_no_rows_needs_no_flag(project, runs):
    for name, flag in (("open", {"has_rows": False}), ("closed", {})):
        table = {"format": 1, "kind": "table", "columns": ["a"], "rows": [[f"{name} cell"]]}
        (runs["slow"] / f"artefacts/{name}.json").write_text(json.dumps(table | flag))
    project.run("report", "slow")
    page = (project.path / "report.html").read_text()
    assert "open cell" in page and "closed cell" not in page
