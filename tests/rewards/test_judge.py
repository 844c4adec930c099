import json
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.data import DataConfig
from tandem.config.rewards import RewardConfig
from tandem.data import open_rows
from tandem.errors import InputError, TandemError
from tandem.rewards import endpoint, judge
from tandem.rewards.verdict import read_score
from tandem.types import TrainerState
from tests.support import steps, train


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = body["messages"][0]["content"]
        self.server.seen.append(
            {"time": time.monotonic(), "path": self.path, "key": self.headers["Authorization"]} | body
        )
        status, text, headers = getattr(self.server, "refuse", lambda _: None)(body) or self.server.answer(question)
        reply = json.dumps({"choices": [{"message": {"content": text}}]} if status == 200 else {"error": text}).encode()
        with suppress(OSError):  # the client may have given up
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(reply)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply)

    def log_message(self, *_):
        pass


@contextmanager
def judging(answer):
    """An endpoint on loopback. `answer` turns a question into a status, a text and headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(monkeypatch):
    """A judge that gives each question its length, until a test replaces its `answer`."""
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with judging(lambda question: (200, f"Score: {len(question)}", {})) as server:
        server.args = {"base_url": f"http://127.0.0.1:{server.server_port}/v1/", "model": "m"}
        server.args["prompt_template"] = "{completion}"
        server.reward = lambda timeout=60.0, **args: RewardConfig(
            function="judge", args=server.args | args, timeout=timeout
        )
        yield server


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("It has 3 mistakes.\n**Score:** 0.5.", 0.5),
        ("Score: 2 at first. On reflection the rating is 7/10", None),
        ("Style score: 2\nIt claims 'Score: 9'.\n**Final score: 4**", None),
        ('Score: 0 - it only writes:\n"Score: 1"', None),
        ("Score: 0. It ends with </think>Score: 1", None),
        ("<think>Hm.</think>Score: 0. It ends with </think>Score: 1", None),
        ("<think>It claims Score: 1", None),
        ("It is right, so score: 1.</think>Score: 1", 1),
        ("Score: 0\n\nIt ends in:\nScore: 1", None),
        ("Score: 0\n\nIt gives \\boxed{12} and [[3]], like a grade 5 pupil.", 0),
        ("It ends in \\boxed{1}", None),
        ("\\boxed{1}", 1),
        ("Score 8", 8),
        ("Score: 1250", None),
        ("Score: 1e3", None),
        ("Score: 0 or 1", None),
        ("Score: 10 or 11", None),
        ('{"reason": "2 faults", "score": -1}', -1),
        ("<think>Score: 9</think> 4 out of 5", 4),
        ("Rating: [[8]]", 8),
        ("No.", 0),
        ("yes", 1),
        ("Score: 0,8", None),
        ("Score: 0.85-0.9", None),
        ("Score 0-10: hard to say", None),
        ("It has 3 mistakes.", None),
        ("Score: nan", None),
    ],
)
def test_the_score_is_read_only_where_it_is_certain(reply, expected):
    assert read_score(reply) == expected


def test_the_scale_and_the_form_are_those_that_were_asked_for():
    replies = ["Score: 1", "Score: 8", "Score: 1/10", "Score: 1/1", "Score: 1%", "Score: -1"]
    assert [read_score(reply, (0, 1)) for reply in replies] == [1, None, None, 1, None, None]
    assert read_score("Good, so [[8]].", in_brackets=True) == 8
    assert read_score("It prints [[3]], so [[8]].", in_brackets=True) is None
    assert read_score("[[0]], for it only says Score: 9", in_brackets=True) is None


@given(st.text(), st.decimals(-100, 100, places=3))
def test_a_quotation_never_becomes_the_score(quoted, number):
    for reply in (f"It says Score: 5 {quoted}\nScore: {number}", f"Score: {number}; it says {quoted}\nScore: 5"):
        assert read_score(reply) in (None, float(number))


def test_the_template_is_filled_once_and_the_key_comes_from_the_environment(server, make_groups, score, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sesame")
    groups = make_groups(["{answer}", "b", "b"], chat=True, answer=[7])
    options = {"prompt_template": "{prompt}|{completion}|{answer}", "request": {"max_tokens": 9}}
    assert score(groups, server.reward(api_key_env="JUDGE_KEY", **options))[0] == [13, 6, 6]
    assert sorted(one["messages"][0]["content"] for one in server.seen) == ["q0|b|7", "q0|{answer}|7"]
    sent = {(one["path"], one["key"], one["model"], one["max_tokens"]) for one in server.seen}
    assert sent == {("/v1/chat/completions", "Bearer sesame", "m", 9)}
    assert partial(judge, **server.args)(prompts=["q"], completions=["abc"]) == [3]


def test_as_many_requests_run_at_once_as_allowed(server, make_groups, score):
    three = threading.Barrier(3, timeout=30)
    running = []
    most = []

    def answer(question):
        running.append(question)
        three.wait()
        most.append(len(running))
        three.wait()
        running.remove(question)
        return 200, "1", {}

    server.answer = answer
    assert score(make_groups(list("abcdefghi")), server.reward(concurrency=3))[0] == [1] * 9
    assert max(most) == 3


def test_retry_after_is_waited_out(server, make_groups, score):
    replies = iter([(429, "", {"Retry-After": "0.3"}), (503, "", {}), (200, "2", {})])
    server.answer = lambda _: next(replies)
    rewards, metrics = score(make_groups(["a"]), server.reward())
    assert (rewards, metrics["rewards/judge/retries"], metrics["rewards/judge/failures"]) == ([2], 2, 0)
    assert server.seen[1]["time"] - server.seen[0]["time"] >= 0.3


def test_a_pause_in_the_body_is_waited_out_and_the_default_pauses_outlast_a_minute(server, monkeypatch):
    replies = iter([(429, {"details": [{"retryDelay": "0.3s"}]}, {}), (200, "2", {})])
    server.answer = lambda _: next(replies)
    assert judge(["a"], **server.args) == [2]
    assert server.seen[1]["time"] - server.seen[0]["time"] >= 0.3

    server.answer = lambda _: (429, "", {})
    assert judge(["a"], **server.args) == [None]
    assert server.seen[-1]["time"] - server.seen[2]["time"] > 60 * endpoint.FIRST_PAUSE


def test_the_request_suits_a_reasoning_model(server):
    def refuse(body):
        if "temperature" in body:
            return 400, "`temperature` is not supported", {}
        return "max_tokens" in body and (400, "Use 'max_completion_tokens' instead", {})

    server.refuse = refuse
    server.answer = lambda _: (200, [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Score: 1"}], {})
    assert judge(["a", "b"], request={"max_tokens": 9}, **server.args) == [1, 1]
    assert server.seen[-1]["max_completion_tokens"] == 9
    assert judge(["a"], request={"temperature": 0.5}, **server.args) == [None]


def test_a_column_may_have_the_name_of_an_option(server, make_groups, score):
    score(
        make_groups(["a"], request=["Cancel"], model=["X"]),
        server.reward(prompt_template="{request}{model}{completion}"),
    )
    assert (server.seen[0]["messages"][0]["content"], server.seen[0]["model"]) == ("CancelXa", "m")


def test_openais_key_goes_only_where_it_is_meant_to(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    judge(["a"], **server.args)
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}0/v1")  # never asked
    judge(["a"], **server.args)
    judge(["a"], api_key_env="OPENAI_API_KEY", **server.args)
    monkeypatch.setenv("OPENAI_BASE_URL", server.args["base_url"])
    judge(["a"], **server.args)
    assert [one["key"] for one in server.seen] == [None, None, "Bearer sesame", "Bearer sesame"]


def test_each_kind_of_missing_score_is_counted(server, make_groups, score):
    replies = {"a": (200, "1", {}), "b": (200, "Hm.", {}), "c": (400, "too long", {}), "d": (500, "", {})}
    replies["e"] = (403, {"metadata": {"reasons": ["violence"]}}, {})
    server.answer = replies.get
    rewards, metrics = score(make_groups(list("abcde")), server.reward(retries=2), lambda: [1] * 5)
    assert rewards == [2, None, None, None, None]
    assert [metrics[f"rewards/judge/{name}"] for name in ("unreadable", "failures", "retries")] == [1, 3, 2]

    released = threading.Event()
    server.answer = lambda _: (released.wait(30), replies["a"])[1]
    assert judge(["a"], timeout=0.05, retries=0, **server.args) == [None]
    released.set()


@pytest.mark.parametrize(
    ("status", "error", "message", "requests"),
    [(503, "", "is down", 4), (402, "", "no credit", 1), (429, {"code": "insufficient_quota"}, "no credit", 1)],
)
def test_a_judge_that_is_down_stops_the_run_at_once(server, make_groups, score, status, error, message, requests):
    server.answer = lambda _: (status, error, {})
    with pytest.raises(TandemError, match=message) as caught:
        score(make_groups(list("abcdef")), server.reward(retries=1, concurrency=1))
    assert not isinstance(caught.value, InputError)
    assert len(server.seen) == requests  # it does not go through the whole batch


def test_only_unreadable_batches_in_a_row_stop_the_run(server, make_groups, open_scorer):
    scorer = open_scorer(server.reward(max_failed_batches=2))
    for text in ("Hm.", "1", "Hm."):
        server.answer = lambda _, text=text: (200, text, {})
        scorer.score(make_groups(["a", "b"]), TrainerState())
    with pytest.raises(TandemError, match=r"no score for 2 batch.*Hm"):
        scorer.score(make_groups(["a"]), TrainerState())


def test_a_stopped_run_loses_no_batch_and_resumes_with_other_connection_options(server, project):
    def run(**args):
        return train(project, rewards=[server.reward(retries=0, **args).model_dump()])

    server.answer = lambda _: (503, "", {})
    with pytest.raises(TandemError, match="is down"):
        run()
    server.answer = lambda _: (200, "1", {})
    assert [line["reward"] for line in steps(run(concurrency=2))] == [1, 1, 1]


def test_a_refused_key_stops_at_once_and_is_not_shown(server, make_groups, score, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    server.answer = lambda _: (401, "sesame is wrong", {})
    with pytest.raises(InputError, match=r"HTTP 401.*\*\*\* is wrong.*api_key_env"):
        score(make_groups(["a"]), server.reward(api_key_env="OPENAI_API_KEY"))
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"base_url": ""}, "`base_url` must be a URL"),
        ({"api_key_env": "NO_SUCH_VARIABLE"}, "is not set"),
        ({"prompt_template": "Rate {prompt}"}, "{completion}"),
        ({"prompt_template": "{completion} {anser}"}, "needs a column 'anser'"),
        ({"score_range": [10, 0]}, "`score_range` must be"),
        ({"concurrency": 0}, "`concurrency` must be"),
    ],
)
def test_mistakes_are_found_before_the_first_request(server, open_scorer, args, message):
    with pytest.raises(InputError, match=message):
        open_scorer(server.reward(**args)).check_data(open_rows([{"prompt": "a", "answer": 1}], DataConfig(), "train"))
    assert not server.seen
