"""The report, as a reader meets it in a browser."""

import itertools
import json
import random
import re
import shlex
import shutil

import pytest

from tandem.cli import main
from tandem.monitor import report
from tests.agents.scripts import Stage, multiply, save_model
from tests.images.families import picture
from tests.monitor.folders import episode_lines, sample_lines, step_line, troubled_lines, write_lines, write_run
from tests.support import read_lines

pytestmark = pytest.mark.slow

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
        window = browser.new_context(offline=True, has_touch=True)
        window.set_default_timeout(15_000)
        window.new_page()  # or the window would close with each test's tab
        yield window


@pytest.fixture
def open_page(window):
    """Opens a file. By the end of the test the page must have raised no error and asked for nothing."""
    page, problems, opened = window.new_page(), [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(("data:", *opened)) or problems.append(request.url))

    def open_page(path, address=""):
        opened.append(path.as_uri())
        page.goto("about:blank")
        page.goto(path.as_uri() + address)
        page.wait_for_selector("main:not([aria-busy])")
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return page

    yield open_page
    assert page.evaluate("window.hacked") is None
    page.close()
    assert not problems


@pytest.fixture
def show(open_page, tmp_path):
    def show(*folders):
        assert main(["report", *map(str, folders), "--output", str(tmp_path / "page.html")]) == 0
        return open_page(tmp_path / "page.html")

    return show


@pytest.fixture(scope="module")
def dip_page(tmp_path_factory):
    """3,000 noisy steps around 0.8, of which step 1234 alone is 0.1."""
    rng = random.Random(0)

    def line(step):
        return {"step": step, "reward": 0.1 if step == 1234 else round(rng.gauss(0.8, 0.03), 3)}

    folder = write_run(tmp_path_factory.mktemp("dip"), 3000, line=line, samples=None)
    write_lines(folder / "rollouts/step-001234.jsonl", sample_lines(1234))
    write_lines(folder / "rollouts/step-003000.jsonl", sample_lines(3000))
    report.write_report([folder], folder / "report.html")
    return folder / "report.html"


def chart(page, metric):
    return page.locator(f'figure[data-metric="{metric}"]')


def readout(page, metric):
    return chart(page, metric).locator(".readout a").all_inner_texts()


def rows(table):
    return table.evaluate(
        "table => [...table.querySelectorAll('tr:has(td)')].map(row => [...row.cells].map(cell => cell.textContent))"
    )


def lines(page, selector):
    """The text of each element, as one line."""
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def listed(page, section):
    return page.locator(f"#{section} .rows a").evaluate_all("rows => rows.map(row => Number(row.dataset.group))")


def arrives_at(page, ending):
    """Waits until the address ends in this way. It is completed only when the place is on show."""
    page.wait_for_url(re.compile(f"{re.escape(ending)}$"), wait_until="commit")


def go_to(page, step):
    page.fill("#samples [name=step]", str(step))
    page.press("#samples [name=step]", "Enter")


def points(path):
    return [tuple(map(float, pair.split())) for pair in path.get_attribute("d")[1:].split("L")]


def click_point(page, metric, index, curve=0):
    x, y = points(chart(page, metric).locator("path").nth(curve))[index]
    chart(page, metric).locator("svg").click(position={"x": x, "y": y})


def completions(page, selector):
    return page.locator(f"{selector} .completion").all_text_contents()


def saved(folder, name, step, group):
    return [line for line in read_lines(folder / name / f"step-{step:06d}.jsonl") if line["group"] == group]


def lowest_point(page):
    return max(points(chart(page, "reward").locator("path.raw")), key=lambda point: point[1])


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
    assert readout(page, "kl") == ["0.01 at step 10"]
    click_point(page, "reward", 9)
    page.locator(".prompt", has_text="question 10.0").wait_for()

    page.click("#more summary")
    chart(page, "rewards/brief/std").locator("path").wait_for(state="attached")


def test_the_groups_of_any_step_show_their_rewards_and_advantages(tmp_path, show):
    page = show(write_run(tmp_path, 5))
    assert lines(page, "#samples .rows .note") == ["question 5.0", "question 5.1"]
    go_to(page, 2)
    page.get_by_text("question 2.1").click()
    arrives_at(page, "step=2&group=1")
    assert lines(page, ".sample") == [
        "reward 1.5 correct 1 brief 0.25 advantage +0.707 4 tokens answer 2.1.1",
        "reward 0 correct 0 brief none advantage -0.707 3 tokens, truncated answer 2.1.0",
    ]
    page.click("#samples [name=previous]")
    arrives_at(page, "step=1&group=0")
    assert page.is_disabled("#samples [name=previous]")
    go_to(page, 6)
    page.get_by_text("no samples of step 6").wait_for()


def test_a_steps_overview_tells_failed_from_passed_and_can_be_sorted_and_filtered(tmp_path, show):
    rewards = [[0, 1], [0, 0], [1, 1], [None, None], [0, 0.5], [1, None]]
    samples = [
        {"group": group, "completion": f"Text {group}", "reward": reward, "advantage": 0, "completion_ids": [1] * group}
        | ({} if index else {"prompt": "question", "columns": {"answer": 10**20 + 1 + group}})
        for group, pair in enumerate(rewards)
        for index, reward in enumerate(pair)
    ]
    page = show(write_run(tmp_path, 1, samples=lambda _: samples))
    assert page.locator("#samples .rows .facts > :nth-child(3)").all_text_contents() == [
        *("1 of 2 passed", "all failed", "all passed", "no reward", "all failed", "1 of 2 passed")
    ]
    assert lines(page, "#samples .field") == ["answer: 100000000000000000001"]
    for menu, word, groups in (
        ("sort", "lowest", [1, 4, 0, 2, 5, 3]),
        ("sort", "highest", [2, 5, 0, 4, 1, 3]),
        ("sort", "spread", [0, 4, 1, 2, 3, 5]),
        ("sort", "longest", [5, 4, 3, 2, 1, 0]),
        ("show", "failed", [4, 1]),
        ("show", "passed", [2]),
        ("show", "signal", [4, 0]),
        ("show", "unscored", [5, 3]),
    ):
        page.select_option(f"#samples [name={menu}]", word)
        page.wait_for_url(re.compile(f"group={groups[0]}.*{menu}={word}"), wait_until="commit")
        assert listed(page, "samples") == groups
    page.fill("#samples [name=find]", "text 3")
    arrives_at(page, "group=3&show=unscored&sort=longest&find=text+3")
    assert listed(page, "samples") == [3]


def test_held_out_prompts_show_their_answers_before_and_after_with_the_changed_ones_first(real, open_page):
    page = open_page(real.resumed / "report.html")
    before, after = (read_lines(real.resumed / f"evals/step-00000{step}.jsonl") for step in (0, 6))
    changes = [new["reward"] - old["reward"] for old, new in zip(before, after, strict=True)]
    order = sorted(range(10), key=lambda group: -abs(changes[group]))
    assert listed(page, "held-out") == order != list(range(10))
    assert lines(page, "#held-out h4") == ["Before training", "After step 6"]
    assert completions(page, "#held-out") == [before[order[0]]["completion"], after[order[0]]["completion"]]
    assert lines(page, "#held-out .field") == [f"answer: {order[0] + order[0] ** 2}"]
    better = [group for group in order if changes[group] > 0]
    assert f"Since step 0: {len(better)} better" in page.inner_text("#held-out .counts")
    page.select_option("#held-out [name=show]", "better")
    arrives_at(page, f"group={better[0]}&show=better")
    assert listed(page, "held-out") == better

    click_point(page, "eval/reward", 0)
    arrives_at(page, "#held-out?run=run&step=0&group=0")
    assert completions(page, "#held-out") == [before[0]["completion"]]
    click_point(page, "eval/reward", 2)
    arrives_at(page, f"step=6&group={order[0]}")
    page.select_option("#held-out [name=before]", "4")
    page.locator("h4", has_text="After step 4").wait_for()
    assert completions(page, "#held-out")[0] == saved(real.resumed, "evals", 4, order[0])[0]["completion"]


def test_held_out_prompts_are_compared_with_themselves_when_the_data_has_changed(tmp_path, show):
    for step, prompts in ((0, "abc"), (1, "cxa")):
        samples = [
            {"group": group, "prompt": prompt, "completion": f"{prompt}{step}", "reward": step}
            for group, prompt in enumerate(prompts)
        ]
        write_lines(tmp_path / f"evals/step-00000{step}.jsonl", samples)
    page = show(write_run(tmp_path, 1))
    assert completions(page, "#held-out") == ["c0", "c1"]
    assert lines(page, "#held-out .rows .note") == ["c", "before: c0", "after: c1", "a", "before: a0", "after: a1", "x"]
    assert "2 better, 0 worse, 0 the same. Not evaluated then: 1" in page.inner_text("#held-out .counts")


def test_a_run_of_the_first_release_says_that_it_has_no_held_out_answers(real, show):
    page = show(real.released)
    click_point(page, "eval/reward", 0)
    arrives_at(page, "#held-out?run=released&step=0")
    assert "no held-out answers of step 0" in page.inner_text("#held-out .absent")
    assert sorted(completions(page, "#samples")) == sorted(
        line["completion"] for line in saved(real.released, "rollouts", 3, 0)
    )


def test_a_live_run_does_not_pass_off_its_first_evaluation_as_the_result(real, open_page, tmp_path):
    page = open_page(real.live_page)
    first = f"{read_lines(real.killed / 'metrics.jsonl')[0]['eval/reward']:g} before training"
    (row,) = rows(page.locator("#summary"))
    assert (row[2], row[4], row[5]) == ("4 of 6", f"{first}, not evaluated since", first)

    followed = shutil.copy(real.killed / "report.html", tmp_path / "followed.html")  # as of its checkpoint
    assert open_page(followed).input_value("#samples [name=step]") == "3"
    shutil.copy(real.live_page, followed)
    page.reload()
    page.wait_for_selector("main:not([aria-busy])")
    assert page.input_value("#samples [name=step]") == "4"


def test_the_summary_has_the_best_evaluation_and_enough_decimals(tmp_path, show):
    evaluations = {0: 0.9995, 10: 0.99991, 20: 0.9998}
    metrics = [{"step": step, "reward": 0.9995 if step < 15 else 0.9998} for step in range(1, 31)]
    metrics += [{"step": step, "eval/reward": reward} for step, reward in evaluations.items()]
    write_lines(tmp_path / "a/metrics.jsonl", metrics)
    write_lines(tmp_path / "b/metrics.jsonl", [{"step": 0, "eval/reward": 1 / 128}, {"step": 20, "reward": 0.5}])
    page = show(tmp_path / "a", tmp_path / "b")
    first, second = rows(page.locator("#summary"))
    assert first[3:6] == [
        "0.9995 → 0.9998",
        "0.9995 before training → 0.9998 at step 20, not evaluated since",
        "0.9999 at step 10",
    ]
    assert second[4] == "0.008 before training, not evaluated since"
    assert readout(page, "reward") == ["a: 0.9998 at step 30, average 0.9998", "b: 0.5 at step 20"]


def test_the_address_names_the_place_and_reload_and_back_keep_it(real, show, open_page, tmp_path):
    def is_shown(step, group):
        first = saved(real.resumed, "rollouts", step, group)[0]
        page.locator("#samples .group .prompt").get_by_text(first["prompt"], exact=True).wait_for()
        assert first["completion"] in completions(page, "#samples")
        return page.input_value("#samples [name=step]") == str(step)

    page = show(real.killed, real.resumed)
    click_point(page, "reward", 5, curve=1)
    arrives_at(page, "#samples?run=run&step=6&group=0")
    assert is_shown(6, 0)
    page.click("#samples .rows [data-group='2']")
    arrives_at(page, "step=6&group=2")
    page.click("nav >> text=Held-out")
    page.click("#samples [name=previous]")
    assert is_shown(5, 0)
    page.reload()
    assert is_shown(5, 0)
    page.go_back()
    assert is_shown(6, 2) and "#held-out?run=killed&step=5&group=" in page.url
    page.go_back()
    page.go_back()
    assert is_shown(6, 0)

    open_page(tmp_path / "page.html", "#samples?run=run&step=4&group=1")
    assert is_shown(4, 1) and 0 < page.locator("#samples").bounding_box()["y"] < 400
    open_page(tmp_path / "page.html", "#samples?run=<b>gone&step=x&sort=__proto__")
    assert page.inner_text("#samples .absent") == "This page has no run named <b>gone."


def test_a_dip_of_one_step_is_visible_and_can_be_pointed_at_and_zoomed_to(dip_page, open_page):
    page = open_page(dip_page)
    plot = chart(page, "reward").locator("svg")
    assert float(plot.locator("path.raw").evaluate("path => getComputedStyle(path).opacity")) >= 0.75
    x, y = lowest_point(page)
    for across, up in ((0, 0), (4, 3), (-4, 50)):
        plot.hover(position={"x": x + across, "y": y - up})
        assert re.fullmatch(r"0\.1 at step 1234, average 0\.7\d+", readout(page, "reward")[0])
    assert "Thin line: each step. Bold: average of 61." in chart(page, "reward").inner_text()

    plot.drag_to(plot, source_position={"x": x - 10, "y": 50}, target_position={"x": x + 10, "y": 50})
    steps = [int(tick) for tick in plot.locator("text[text-anchor=middle]").all_text_contents()]
    assert 1100 < min(steps) < 1234 < max(steps) < 1350 and "#" not in page.url
    x, y = lowest_point(page)
    plot.click(position={"x": x, "y": y})
    arrives_at(page, "step=1234&group=0")
    page.click("#all-steps")
    assert "3000" in plot.text_content()


def test_curves_work_by_keyboard(real, show):
    page = show(real.killed, real.resumed)
    chart(page, "reward").locator("svg").focus()
    for key in ("ArrowDown", "Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "+"):
        page.keyboard.press(key)
    assert re.fullmatch(r"run: \S+ at step 4", chart(page, "reward").locator(".pointed").inner_text())
    assert page.is_visible("#all-steps")
    page.keyboard.press("Enter")
    arrives_at(page, "#samples?run=run&step=4&group=0")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('section').id") == "samples"


def test_curves_work_by_touch(dip_page, open_page):
    page = open_page(dip_page)
    plot = chart(page, "reward").locator("svg")
    box, (x, y) = plot.bounding_box(), lowest_point(page)
    screen = page.context.new_cdp_session(page)
    for kind, across in (("touchStart", -80), ("touchMove", -40), ("touchMove", 8), ("touchEnd", None)):
        fingers = [] if across is None else [{"x": box["x"] + x + across, "y": box["y"] + y}]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.wait_for_timeout(100)  # a quicker slide is a fling, and the next tap would only stop that
    chart(page, "reward").get_by_text("0.1 at step 1234").wait_for()
    assert "#" not in page.url and not page.is_visible("#all-steps")
    chart(page, "reward").get_by_label("Zoom in").tap()
    page.locator("#all-steps").wait_for()
    x, y = lowest_point(page)
    plot.tap(position={"x": x + 8, "y": y})
    arrives_at(page, "step=1234&group=0")


@pytest.mark.parametrize("width", [320, 900])
def test_nothing_needs_scrolling_sideways(real, tmp_path, show, width):
    def wide(step):
        return [line | {"completion": "x" * 500, "columns": {"y" * 99: "z" * 99}} for line in sample_lines(step)]

    page = show(real.resumed, write_run(tmp_path / ("long" * 20), 2, samples=wide))
    page.set_viewport_size({"width": width, "height": 600})
    page.select_option("#samples [name=run]", index=1)
    page.get_by_text("x" * 500).first.wait_for()
    page.click("#settings summary")
    overflowing = """[...document.querySelectorAll("html, nav, .card, .text, .field, .rows")]
        .filter(each => each.scrollWidth > each.clientWidth).map(each => each.outerHTML.slice(0, 60))"""
    assert page.evaluate(overflowing) == []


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


def test_a_real_run_has_the_usual_curves_and_times(real, show):
    page = show(real.released)
    for metric in ("reward", "eval/reward", "eval/pass@1", "kl", "entropy", "logprob_gap/max"):
        assert chart(page, metric).locator("path").count() == 1
    assert page.locator("figure[data-metric*='count_of_a']").count() == 0  # the only reward is the total
    assert [row[0] for row in rows(page.locator("#times"))] == [
        *("Generation", "Rewards", "Reference", "Update", "Weight sync", "Trainer idle", "Generator idle")
    ]


def test_runs_overlay_and_a_click_opens_the_run_whose_curve_it_is_on(tmp_path, show):
    first = write_run(tmp_path / "slow" / "run", 4, config={"optimizer": {"lr": 1e-6}})
    second = write_run(
        tmp_path / "fast" / "run",
        8,
        line=lambda step: step_line(step, reward=step / 10, kl=None, **{"logprob_gap/probe": 0.003}),
        samples=lambda step: sample_lines(-step),
        config={"optimizer": {"lr": 0.5}},
    )
    page = show(first, second)
    assert [len(points(curve)) for curve in chart(page, "reward").locator("path").all()] == [4, 8]
    for metric in ("kl", "logprob_gap/probe"):
        assert chart(page, metric).locator("path").count() == 1
    assert [[*row[:4], row[6]] for row in rows(page.locator("#summary"))] == [
        ["slow/run", "tiny", "4", "0.01 → 0.04", "0"],
        ["fast/run", "tiny", "8", "0.1 → 0.8", "0.003"],
    ]
    assert rows(page.locator("#differences")) == [["optimizer.lr", "0.000001", "0.5"]]
    click_point(page, "reward", 2, curve=1)
    page.locator(".prompt", has_text="question -3.0").wait_for()
    click_point(page, "reward", 1, curve=0)
    page.locator(".prompt", has_text="question 2.0").wait_for()
    page.select_option("#samples [name=run]", "fast/run")
    page.locator(".prompt", has_text="question -2.0").wait_for()


def test_more_than_eight_runs_stay_distinct(tmp_path, show):
    page = show(*(write_run(tmp_path / f"run-{index}", 2, samples=None) for index in range(18)))
    looks = "paths => paths.map(getComputedStyle).map(style => [style.stroke, style.strokeDasharray])"
    colours, dashes = zip(*chart(page, "reward").locator("path").evaluate_all(looks), strict=True)
    assert len(set(colours)) == 18 and [len(list(same)) for _, same in itertools.groupby(dashes)] == [8, 8, 2]
    assert [text.partition(":")[0] for text in readout(page, "reward")] == [f"run-{index}" for index in range(18)]


def test_runs_differ_in_reward_code_and_in_the_changes_that_they_accepted(real, show):
    page = show(real.killed, real.resumed)
    accepted = "After step 3: optimizer.lr: 0.01 → 0.02; run.eval_every: 5 → 4; rewards.0 (code, weight or args)"
    assert rows(page.locator("#differences")) == [
        ["optimizer.lr", "0.01", "0.02"],
        ["run.eval_every", "5", "4"],
        ["rewards.0 (code, weight or args)", "version 1", "version 2"],
        ["Changed during the run", "nothing", accepted],
    ]
    assert accepted in page.inner_text("#summary .notice")


def test_runs_differ_in_data_and_in_args_even_where_those_are_hidden(real, tmp_path, show):
    record = json.loads((real.released / "run.json").read_text())
    for name, data, key in (("a", "1", "hunter2"), ("b", "2", "hunter3"), ("c", "1", "hunter2")):
        write_run(tmp_path / name, 1, config={"rewards": [{"args": {"answer_key": name, "api_key": key}}]})
        record["digests"]["data.train"] = data
        (tmp_path / name / "run.json").write_text(json.dumps(record))
        write_lines(tmp_path / name / "evals/step-000000.jsonl", sample_lines(name == "c"))
    page = show(*(tmp_path / name for name in "abc"))
    assert rows(page.locator("#differences")) == [
        ["rewards.0.args.answer_key", "*** (version 1)", "*** (version 2)", "*** (version 3)"],
        ["rewards.0.args.api_key", "*** (version 1)", "*** (version 2)", "*** (version 1)"],
        ["data.train (contents)", "version 1", "version 2", "version 1"],
        ["data.eval (contents)", "version 1", "version 1", "version 2"],
    ]
    assert "hunter" not in page.content()


def test_whole_episodes_are_shown_with_their_trained_tokens_marked(tmp_path, show):
    names = ["tools/call_frequency", "tools/failure_frequency", "episodes/turns", "episodes/fork_rate"]
    metrics = dict.fromkeys([*names, "episodes/failed"], 0.5)
    page = show(write_run(tmp_path, 2, line=lambda step: step_line(step, **metrics), samples=episode_lines))
    assert all(chart(page, metric).is_visible() for metric in metrics)
    assert lines(page, ".episode") == [
        "add(2, 3)</s><s>tool:5</s><s>assistant:It is 5.</s>",
        "Six.</s>",
        "<s>user:Again.</s>Seven.</s>",
    ]
    assert lines(page, "mark") == ["add(2, 3)</s>", "It is 5.</s>", "Six.</s>", "Seven.</s>"]
    assert lines(page, ".prompt") == ["What is 2 + 3?", "What is 2 + 3? Be brief."]
    called, forked, failed = lines(page, ".sample")
    assert "2 tokens" in called and "Branch 2 of 2" in forked
    assert failed.startswith("reward none") and failed.endswith("The episode failed: KeyError: 'board'")


def test_a_curve_of_trouble_leads_to_the_samples_that_had_it(tmp_path, show):
    metrics = {
        "tools/call_frequency": 1,
        "tools/failure_frequency": 0.4,
        "rewards/judge/skipped": 1,
        "tools/timeouts": 0,
    }
    page = show(write_run(tmp_path, 2, line=lambda step: step_line(step, **metrics), samples=troubled_lines))
    click_point(page, "tools/failure_frequency", 0)
    arrives_at(page, "step=1&group=1&show=callfailed")
    assert listed(page, "samples") == [1, 2]
    counts = "3 tool calls failed, in 2 episodes. 1 episode failed. 2 samples had a time-out. 1 sample skipped."
    assert counts in page.inner_text("#samples .counts")
    assert [card.get_attribute("class") for card in page.locator(".sample").all()] == ["sample sought", "sample"]
    assert lines(page, ".sought .notice") == [
        "The call of add failed: No such key",
        "The call of add failed (the model never read this, as the episode had no room left): Too late",
    ]
    assert lines(page, ".episode .error") == ["No such key"]
    colours = [
        page.locator(each).first.evaluate("each => getComputedStyle(each).color") for each in (".error", ".episode")
    ]
    assert colours[0] != colours[1]
    for word, groups in {"timeout": [2, 3], "nocall": [1], "broken": [2]}.items():
        page.select_option("#samples [name=show]", word)
        arrives_at(page, f"group={groups[0]}&show={word}")
        assert listed(page, "samples") == groups

    assert not chart(page, "tools/timeouts").count()
    click_point(page, "rewards/judge/skipped", 1)
    arrives_at(page, "step=2&group=2&show=skipped")
    assert lines(page, ".sought .notice") == ["Skipped, so it was not trained on: The judge is down."]
    assert lines(page, ".rows .tag") == [
        f"{tag}: 1 of 2" for tag in ("failed call", "timed out", "episode failed", "skipped")
    ]


def test_a_chat_is_shown_as_a_conversation(tmp_path, show):
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    sample = sample_lines(1)[0] | {"chat": chat, "columns": {"solution": [{"role": "assistant", "content": "A cat."}]}}
    page = show(write_run(tmp_path, 1, samples=lambda _: [sample]))
    assert lines(page, ".message") == ["system Be brief.", "user [image] What is it?", "assistant A cat."]


def test_tokens_are_shaded_by_their_advantage_and_a_teacher_has_its_curves(tmp_path, show):
    tokens = {"token_texts": ["It", " is", "<b>", " 5"], "advantages": [2.0, -0.5, None, 0.0]}
    sample = sample_lines(1)[0] | tokens | {"completion": "It is 5", "reward": None, "rewards": {}}
    folder = write_run(tmp_path, 1, samples=lambda _: [sample])
    metrics = [{"step": 0, "eval/teacher/kl": 0.9}, {"step": 1, "teacher/kl": 0.5}, {"step": 1, "eval/teacher/kl": 0.4}]
    write_lines(folder / "metrics.jsonl", metrics)
    page = show(folder)
    assert readout(page, "teacher/kl") == ["0.5 at step 1"]
    assert rows(page.locator("#summary"))[0][4:6] == ["KL 0.9 before training → KL 0.4 at step 1", "KL 0.4 at step 1"]
    assert completions(page, "#samples") == ["It is<b> 5"] and "no signal" not in page.inner_text("#samples")
    styles = [re.findall(r"--(\w+)\) (\d+)%", each.get_attribute("style"))[0] for each in page.locator(".token").all()]
    assert styles == [("good", "55"), ("bad", "28"), ("card", "0")]
    page.uncheck("#samples [name=shade]")
    assert completions(page, "#samples") == ["It is 5"]


def long_lines(step):
    return [line | {"completion": "line\n" * 12} for line in sample_lines(step) * 8]


def top_of(page, selector):
    return page.locator(selector).bounding_box()["y"]


def test_back_after_a_reload_returns_to_what_the_reader_saw(tmp_path, show):
    page = show(write_run(tmp_path, 3, samples=long_lines))
    page.click("#more summary")
    chart(page, "rewards/brief/std").locator("path").wait_for(state="attached")
    page.locator("#samples").evaluate("section => section.scrollIntoView()")
    before = top_of(page, "#samples")
    page.click("#samples .rows [data-group='1']")
    arrives_at(page, "group=1")
    page.reload()
    page.wait_for_selector("main:not([aria-busy])")
    page.go_back()
    page.locator(".prompt", has_text="question 3.0").wait_for()
    assert top_of(page, "#samples") == pytest.approx(before, abs=1) and 0 < before < 100


def test_the_focus_follows_back_and_the_top_bar(tmp_path, show):
    page = show(write_run(tmp_path, 3))
    page.click("#more summary")
    for metric in ("kl", "rewards/brief/std"):
        chart(page, metric).locator("svg").press("Enter")
        page.wait_for_selector("#samples:focus")
        page.reload()
        page.wait_for_selector("main:not([aria-busy])")
        page.go_back()
        chart(page, metric).locator("svg:focus").wait_for()
        assert 0 < chart(page, metric).locator("svg").bounding_box()["y"] < page.viewport_size["height"]
    for section in ("settings", "curves", "time", "held-out"):
        page.press(f"nav [href='#{section}']", "Enter")
        page.wait_for_selector(f"#{section}:focus")


@pytest.mark.parametrize("width", [400, 1280])
def test_another_group_opens_at_its_top(tmp_path, show, width):
    page = show(write_run(tmp_path, 1, samples=long_lines))
    page.set_viewport_size({"width": width, "height": 600})
    if width > 860:  # the overview stays in view beside the group
        page.locator(".sample").nth(8).scroll_into_view_if_needed()
        assert top_of(page, "#samples .group") < 0
    else:
        page.locator("#samples .overview").evaluate("overview => overview.scrollIntoView(false)")
    page.locator("#samples .rows [data-group='1']").evaluate("row => { row.focus({preventScroll: true}); row.click() }")
    arrives_at(page, "group=1")
    assert 40 < top_of(page, "#samples .group") < 100


def test_the_page_shows_where_a_fork_leaves_its_parent(tmp_path, show):
    parent = write_run(tmp_path / "parent", 8)
    other = write_run(tmp_path / "other", 8, line=lambda step: step_line(step, loss=1))
    fork = write_run(tmp_path / "fork", 8, line=lambda step: step_line(step, grad_norm=2.0 + (step > 4)))
    (fork / "run.json").write_text(json.dumps({"forked_from": {"id": "1", "dir": "runs/parent", "step": 3}}))
    page = show(parent, other, fork)
    assert lines(page, ".origin") == [
        "fork was forked from runs/parent after step 3.",
        "fork has the curves of parent up to step 4, and they part at step 5.",
    ]
    x, _ = points(chart(page, "reward").locator("path").first)[3]
    assert float(chart(page, "reward").locator(".parting").get_attribute("x1")) == pytest.approx(x, abs=0.1)
    page.click(".origin a")
    arrives_at(page, "run=fork&step=5&group=0")


def test_a_real_runs_episodes_are_marked_as_they_were_trained(tmp_path, monkeypatch, show):
    stage = Stage(tmp_path, (tmp_path / "model", save_model(tmp_path / "model", "plain")), monkeypatch)
    stage.run(["multiply(3, 4)", "It is 12."], tools=[multiply])
    page = show(stage.result.run_dir)
    assert lines(page, "mark") == ["multiply(3, 4)<|im_end|>", "It is 12.<|im_end|>"] * 2
    assert all("<|im_start|>tool 12<|im_end|>" in episode for episode in lines(page, ".episode"))
    assert chart(page, "tools/call_frequency").is_visible()


def test_a_real_runs_failed_calls_are_all_shown_even_one_whose_result_did_not_fit(tmp_path, monkeypatch, show):
    def lookup(key: str) -> str:
        """Looks a key up.

        Args:
            key: The key.
        """
        raise KeyError("x" * 900 if key == "long" else key)

    stage = Stage(tmp_path, (tmp_path / "model", save_model(tmp_path / "model", "plain")), monkeypatch)
    rows = [{"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look it up."}]}]
    stage.run(['lookup("short")', 'lookup("long")', "Done."], rows=rows, tools=[lookup])
    page = show(stage.result.run_dir)
    click_point(page, "tools/failure_frequency", 0)
    arrives_at(page, "step=1&group=0&show=callfailed")
    assert stage.metrics["tools/call_frequency"] * stage.metrics["tools/failure_frequency"] == 2
    assert "4 tool calls failed, in 2 episodes" in page.inner_text("#samples .counts")
    assert ["never read" in notice for notice in lines(page, ".sought .notice")] == [False, True] * 2
    assert ["short" in error for error in lines(page, ".episode .error")] == [True] * 2
    assert lines(page, ".message")[-1] == "user Look it up." and "role" not in page.inner_text("#samples .group")


def test_what_a_model_or_a_user_wrote_stays_text(tmp_path, show):
    def samples(step):
        texts = {"prompt": HOSTILE, "source": HOSTILE, "completion": HOSTILE + "\x00\x1b[2J\u202e\ud800"}
        names = {"rewards": {HOSTILE: 1, "__proto__": 2}, "extras": {HOSTILE: HOSTILE}, "columns": {HOSTILE: HOSTILE}}
        call = {"name": HOSTILE, "status": "failed", "result": HOSTILE, "shown": True}
        troubles = {"failure": HOSTILE, "skipped": HOSTILE, "tool_calls": [call]}
        names["columns"]["chat"] = [{"role": HOSTILE, "content": HOSTILE}]
        plain = [line | texts | names for line in sample_lines(step)]
        return [*plain, plain[0] | {"spans": [[HOSTILE, True], [HOSTILE, False]]} | troubles]

    folder = write_run(
        tmp_path / "<img src=x onerror='window.hacked = 1'>?&#%",
        2,
        line=lambda step: step_line(step, **{f"rewards/{HOSTILE}/mean": 1, HOSTILE: 2, "__proto__": 3}),
        samples=samples,
        config={"model": {"name": HOSTILE}, "data": {"system_prompt": HOSTILE}},
    )
    shutil.copytree(folder / "rollouts", folder / "evals")
    page = show(folder)
    page.click("#more summary")
    chart(page, "__proto__").wait_for()
    page.click("#samples [name=previous]")
    arrives_at(page, "step=1&group=0")
    assert page.inner_text("h1") == folder.name
    assert page.locator(".prompt").all_text_contents() == [HOSTILE] * 2
    assert completions(page, "#samples")[0].startswith(HOSTILE + r"\u0000\u001b[2J\u202e")
    assert page.text_content("#samples .episode") == HOSTILE * 2
    assert f"Reward: {HOSTILE}" in page.locator("h3").all_text_contents()
    assert HOSTILE in page.locator("#all-settings td").all_text_contents()
    assert page.locator("img, b, main script").count() == 0


def test_a_run_that_was_killed_in_mid_line_and_one_that_has_just_begun(tmp_path, show):
    killed = write_run(
        tmp_path / "killed", 3, line=lambda step: step_line(step, reward=[None, 1, float("nan")][step % 3])
    )
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "reward": 0.')
    torn = killed / "rollouts" / "step-000003.jsonl"
    torn.write_bytes(torn.read_bytes()[:-20])
    (killed / "rollouts" / "step-000002.jsonl").unlink()
    page = show(killed)
    assert readout(page, "reward") == ["1 at step 1"]
    page.click("#samples .rows [data-group='1']")
    arrives_at(page, "step=3&group=1")
    assert completions(page, "#samples") == ["answer 3.1.0"]
    page.click("#samples [name=previous]")
    arrives_at(page, "step=1&group=0")

    (tmp_path / "metrics.jsonl").touch()
    assert "No step has finished yet" in show(tmp_path).inner_text("main")


def test_a_long_run_is_drawn_with_few_points_and_keeps_its_spike(tmp_path, show):
    def line(step):
        return {"step": step, "logprob_gap/max": 0.5 if step == 4321 else 1e-6 * (step % 7)}

    page = show(write_run(tmp_path, 10_000, line=line, samples=None))
    drawn = points(chart(page, "logprob_gap/max").locator("path"))
    assert len(drawn) < 1000
    assert sum(y < 50 for _, y in drawn) == 1
    assert readout(page, "logprob_gap/max") == ["4e-6 at step 10000"]


def test_a_step_that_was_left_out_names_a_command_that_shows_it(tmp_path, show, open_page, monkeypatch):
    monkeypatch.setattr(report, "SAMPLES_BUDGET", 6000)
    monkeypatch.chdir(tmp_path)
    page = show(write_run(tmp_path / "it's a run", 100))
    assert "of the 100 saved steps" in page.inner_text("#samples .coverage")
    go_to(page, 33)
    assert main(shlex.split(page.inner_text("#samples code"))[1:]) == 0
    assert open_page(tmp_path / "step-33.html").inner_text(".prompt") == "question 33.0"


def test_a_prompts_image_is_shown_as_a_thumbnail_and_a_deleted_one_as_a_note(tmp_path, show):
    images = [{"start": 0, "length": 1, "file": name} for name in ("a.png", "gone.png")]
    sample = sample_lines(1)[0] | {"images": images, "prompt_ids": [1]}
    folder = write_run(tmp_path, 1, samples=lambda _: [sample])
    (folder / "rollouts/images").mkdir()
    picture(0, (640, 320)).save(folder / "rollouts/images/a.png")
    page = show(folder)
    assert page.locator(".thumbnails img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 160
    assert lines(page, ".thumbnails") == ["[image]"]
