"""The report, as a reader meets it in a browser."""

import json
import shlex
import shutil

import pytest

import tandem
from tandem.cli import main
from tandem.monitor import report
from tests.monitor.folders import sample_lines, step_line, write_run

HOSTILE = (
    "</script><script>window.hacked = 1</script><!--<script><img src=x onerror='window.hacked = 1'>"
    '"><b>&amp; ${1} {{ 1 }} é 中 🙂\n  indented'
)


@pytest.fixture(scope="module")
def window():
    """Each test opens a tab in it, which costs Chromium far less than a window of its own."""
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        window = browser.new_context(offline=True)
        window.new_page()  # or the window would close with each test's tab
        yield window


@pytest.fixture
def open_page(window):
    """Opens a file. By the end of the test the page must have raised no error and asked for nothing."""
    page, problems, opened = window.new_page(), [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url in opened or problems.append(request.url))

    def open_page(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        page.wait_for_selector("main:not([aria-busy])")
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return page

    yield open_page
    assert page.evaluate("window.hacked") is None
    page.close()
    assert not problems


@pytest.fixture
def show(open_page):
    def show(*folders):
        assert main(["report", *map(str, folders)]) == 0
        return open_page(folders[0] / "report.html")

    return show


def chart(page, metric):
    return page.locator(f'figure[data-metric="{metric}"]')


def rows(table):
    return [row.locator("td").all_inner_texts() for row in table.locator("tr:has(td)").all()]


def go_to(page, step):
    page.fill("#step", str(step))
    page.press("#step", "Enter")


def points(path):
    return [tuple(map(float, pair.split())) for pair in path.get_attribute("d")[1:].split("L")]


def test_every_curve_is_drawn_where_its_axes_say(tmp_path, show):
    page = show(write_run(tmp_path, 20))
    wanted = ["reward", "rewards/correct/mean", "rewards/brief/mean", "eval/reward", "eval/pass@4", "kl", "entropy"]
    for metric in (*wanted, "completions/mean_length", "logprob_gap/max", "loss"):
        assert len(points(chart(page, metric).locator("path"))) == (2 if metric.startswith("eval") else 20)
    assert "Near 0 is normal" in chart(page, "loss").inner_text()

    reward = chart(page, "reward")
    ticks = {tick.text_content(): tick for tick in reward.locator("svg text").all()}
    x, y = points(reward.locator("path"))[9]
    assert x == pytest.approx(float(ticks["10"].get_attribute("x")), abs=0.1)
    assert y == pytest.approx(float(ticks["0.1"].get_attribute("y")) - 4, abs=0.1)

    reward.locator("svg").hover(position={"x": x, "y": y})
    assert chart(page, "kl").locator(".readout").inner_text() == "0.01 at step 10"
    reward.locator("svg").click(position={"x": x, "y": y})
    page.get_by_text("question 10.0").wait_for()

    page.click("#more summary")
    chart(page, "rewards/brief/std").locator("path").wait_for(state="attached")


def test_the_groups_of_any_step_show_their_rewards_and_advantages(tmp_path, show):
    page = show(write_run(tmp_path, 5))
    assert page.locator(".prompt").all_inner_texts() == ["question 5.0", "question 5.1"]
    go_to(page, 2)
    page.get_by_text("question 2.1").wait_for()
    assert [[cell.strip() for cell in row] for row in rows(page.locator(".group").last)] == [
        ["1.5", "1", "0.25", "+0.707", "4", "answer 2.1.1"],
        ["0", "0", "none", "-0.707", "3, truncated", "answer 2.1.0"],
    ]
    page.click("#previous")
    page.get_by_text("question 1.0").wait_for()
    assert page.is_disabled("#previous")
    go_to(page, 6)
    page.get_by_text("no samples of step 6").wait_for()


def test_where_the_time_went_with_and_without_overlap(tmp_path, show):
    page = show(write_run(tmp_path / "a", 3), write_run(tmp_path / "b", 3, config={"rollout": {"max_lag": 1}}))
    in_turn, overlapped = page.locator("#times .card").all()
    assert [row[:3] for row in rows(in_turn)] == [
        ["Generation", "5 s", "50%"],
        ["Rewards", "1 s", "10%"],
        ["Update", "3 s", "30%"],
        ["Weight sync", "0.5 s", "5%"],
        ["Other", "0.5 s", "5%"],
    ]
    assert "overlap" in overlapped.inner_text() and "Other" not in overlapped.inner_text()


def test_runs_overlay(tmp_path, show):
    first = write_run(tmp_path / "slow" / "run", 4, config={"optimizer": {"lr": 1e-6}})
    second = write_run(
        tmp_path / "fast" / "run",
        8,
        line=lambda step: step_line(step, kl=None, **{"logprob_gap/probe": 0.003}),
        samples=lambda step: sample_lines(-step),
        config={"optimizer": {"lr": 0.5}},
    )
    page = show(first, second)
    curves = chart(page, "reward").locator("path").all()
    assert [len(points(curve)) for curve in curves] == [4, 8]
    assert len({curve.evaluate("path => getComputedStyle(path).stroke") for curve in curves}) == 2
    for metric in ("kl", "logprob_gap/probe"):
        assert chart(page, metric).locator("path").count() == 1
    assert [row[:6] for row in rows(page.locator("#summary"))] == [
        ["slow/run", "tiny", "4", "0.01 → 0.04", "0.25 → 0.29", "0"],
        ["fast/run", "tiny", "8", "0.01 → 0.08", "0.25 → 0.33", "0.003"],
    ]
    assert rows(page.locator("#differences")) == [["optimizer.lr", "0.000001", "0.5"]]
    page.select_option("#run", "fast/run")
    page.get_by_text("question -4.0").wait_for()


def test_what_a_model_or_a_user_wrote_stays_text(tmp_path, show):
    texts = {"prompt": HOSTILE, "source": HOSTILE, "completion": HOSTILE + "\x00\x1b[2J\u202e\ud800"}
    names = {"rewards": {HOSTILE: 1, "__proto__": 2}, "extras": {HOSTILE: HOSTILE}}
    folder = write_run(
        tmp_path / "<img src=x onerror='window.hacked = 1'>",
        2,
        line=lambda step: step_line(step, **{f"rewards/{HOSTILE}/mean": 1, HOSTILE: 2, "__proto__": 3}),
        samples=lambda step: [line | texts | names for line in sample_lines(step)],
        config={"model": {"name": HOSTILE}, "data": {"system_prompt": HOSTILE}},
    )
    page = show(folder)
    page.click("#more summary")
    chart(page, "__proto__").wait_for()
    assert page.inner_text("h1") == folder.name
    assert page.locator(".prompt").first.inner_text() == HOSTILE
    assert page.locator("td .text").first.text_content().startswith(HOSTILE + r"\u0000\u001b[2J\u202e")
    assert f"Reward: {HOSTILE}" in page.locator("h3").all_text_contents()
    assert HOSTILE in page.locator("#all-settings td").all_text_contents()
    assert page.locator("img, b, main script").count() == 0


def test_a_killed_run_and_one_that_has_just_begun(tmp_path, show):
    killed = write_run(
        tmp_path / "killed", 3, line=lambda step: step_line(step, reward=[None, 1, float("nan")][step % 3])
    )
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "reward": 0.')
    torn = killed / "rollouts" / "step-000003.jsonl"
    torn.write_bytes(torn.read_bytes()[:-20])
    (killed / "rollouts" / "step-000002.jsonl").unlink()
    page = show(killed)
    assert chart(page, "reward").locator(".readout").inner_text() == "1 at step 1"
    assert page.locator("td .text").count() == 3
    page.click("#previous")
    page.get_by_text("question 1.0").wait_for()

    (tmp_path / "metrics.jsonl").touch()
    assert "No step has finished yet" in show(tmp_path).inner_text("main")


def test_a_long_run_is_drawn_with_few_points_and_keeps_its_spike(tmp_path, show):
    def line(step):
        return step_line(step, **{"logprob_gap/max": 0.5 if step == 4321 else 1e-6 * (step % 7)})

    page = show(write_run(tmp_path, 10_000, line=line, samples=None))
    gap = chart(page, "logprob_gap/max")
    drawn = points(gap.locator("path"))
    assert len(drawn) < 1000
    assert sum(y < 50 for _, y in drawn) == 1
    assert gap.locator(".readout").inner_text() == "4e-6 at step 10000"


def test_a_step_that_was_left_out_names_a_command_that_shows_it(tmp_path, show, open_page, monkeypatch):
    monkeypatch.setattr(report, "SAMPLES_BUDGET", 6000)
    monkeypatch.chdir(tmp_path)
    page = show(write_run(tmp_path / "it's a run", 100))
    assert "of the 100 saved steps" in page.inner_text("#coverage")
    go_to(page, 33)
    assert main(shlex.split(page.inner_text("#groups code"))[1:]) == 0
    assert open_page(tmp_path / "step-33.html").locator(".prompt").first.inner_text() == "question 33.0"


def test_training_writes_the_page_at_each_checkpoint_and_at_the_end(project, open_page):
    class CopyPage(tandem.Callback):
        def on_step(self, state, metrics, groups):
            if state.step == 3:
                shutil.copy(project.parent / "run/report.html", project.with_name("earlier.html"))

    overrides = {"run.checkpoint_every": 2, "data.eval": project.with_name("rows.jsonl"), "algorithm.beta": 0.1}
    result = tandem.train(tandem.load_config(project, overrides), callbacks=[CopyPage()])
    assert open_page(project.with_name("earlier.html")).input_value("#step") == "2"

    page = open_page(result.run_dir / "report.html")
    lines = list(map(json.loads, (result.run_dir / "rollouts/step-000003.jsonl").read_text().splitlines()))
    assert sorted(page.locator("td .text").all_text_contents()) == sorted(line["completion"] for line in lines)
    assert page.locator(".prompt").all_text_contents() == [line["prompt"] for line in lines if "prompt" in line]
    for metric in ("reward", "eval/reward", "eval/pass@1", "kl", "entropy", "logprob_gap/max"):
        assert chart(page, metric).locator("path").count() == 1
    assert [row[0] for row in rows(page.locator("#times"))] == [
        *("Generation", "Rewards", "Reference", "Update", "Weight sync", "Other", "Trainer idle", "Generator idle")
    ]
