import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.rewards import math_answer

SOLUTION = "She sells 16 - 7 = <<16-7=9>>9 eggs for 9 * 2 = $<<9*2=18>>18.\n#### 18"
ENDLESS = r"\boxed{9^{9^{9^{9}}}}"

EQUAL = [
    ("18", SOLUTION),
    ("The answer is 9, times 2.\n#### 18", SOLUTION),
    ("#### 18\nThat took 3 steps.", SOLUTION),
    ("#### $18", "18"),
    ("#### 18 dollars", "18"),
    ("#### Step 1: add 9 and 9\nThat gives 18", "18"),
    ("#### 1\n" + r"So \boxed{18}", "18"),
    (r"The final answer is 17. No: \boxed{18}, after 3 tries", "18"),
    (r"\boxed{\$18}", "18"),
    ("So she makes **18** dollars.", "18"),
    ("So she makes **$18**.", "18"),
    ("**Answer:** 18", "18"),
    ("Each costs $2 and so she makes $18.", "18"),
    ("She has $5 + $13 = $18 left.", "18"),
    (r"She makes \$18.", "18"),
    (r"<think>\boxed{17}?</think><answer>18</answer>", "18"),
    ("The total is 1,234,567.", "#### 1234567"),
    ("1234", "#### 1,234"),
    ("It falls to \N{MINUS SIGN}3", "-3"),
    ("18.00", 18),
    ("18", 18.0),
    ("0", 0),
    (r"\boxed{10^{-7}}", 1e-7),
    ("The answer is 0.5", r"\dfrac{1}{2}"),
    (r"The answer is \dfrac{1}{2}.", "1/2"),
    (r"So we get $2\sqrt{2}$.", r"\sqrt{8}"),
    ("0.333333", r"\frac{1}{3}"),
    ("It is 25%", "25"),
    ("2^-50", r"\frac{1}{2^{50}}"),
    ("2**10", "1024"),
    ("1e-7", "0.0000001"),
    ("1.5E+3", "1500"),
    ("2*pi", r"2\pi"),
    ("It takes 1 1/2 hours", "1.5"),
    ("A: 18", "18"),
    ("x^0.5", "x^{0.5}"),
    ("The answer is ±7", r"\pm 7"),
    ("y+x=0", "x+y=0"),
    ("x = 5", "5"),
    (r"\boxed{(1, 2)}", "(1,2)"),
    (r"\boxed{\text{Monday}}", r"\text{Monday}"),
]
UNEQUAL = [
    ("9", SOLUTION),
    ("", "18"),
    ("I do not know.", "18"),
    ("The answer is 18.\n#### 17", "18"),
    ("<think>It is 18</think>No idea.", "18"),
    (r"\boxed{17} or \boxed{18}", "18"),
    ("17, 18", "18"),
    ("-18", "18"),
    ("It is -$18", "18"),
    ("2^-50", "2^-51"),
    (r"\boxed{2^{-50}}", "2^{-51}"),
    (r"\boxed{2^{-5000}}", "2^{-5001}"),
    (r"\boxed{(2^{-60}, 1, 2)}", "(2^{-61}, 1, 2)"),
    (r"\boxed{x = 2^{-60}}", "x = 2^{-61}"),
    ("The answer is 2^-50", "2"),
    ("0.0000001", "0.0000002"),
    ("0", "0.0000001"),
    ("1 1/2", "1"),
    ("+/-7", "7"),
    ("7", "+/-7"),
    ("7", "±7"),
    ("The answer is ± 7", "7"),
    (r"\boxed{\pm 7}", "7"),
    ("x-y=0", "x+y=0"),
    (r"\boxed{x-y=0}", "$x+y=0$"),
    ("2", r"2 \sqrt{3} meters"),
    ("100000000000000000001", "100000000000000000000"),
]


@pytest.mark.parametrize(("completion", "gold"), EQUAL)
def test_equal_answers_score_one(completion, gold):
    assert math_answer([completion], answer=[gold], timeout=60) == [1.0]


@pytest.mark.parametrize(("completion", "gold"), UNEQUAL)
def test_different_answers_score_zero(completion, gold):
    assert math_answer([completion], answer=[gold], timeout=60) == [0.0]


@pytest.mark.parametrize("gold", [None, "", float("nan"), "see the appendix", r"\frac{"])
def test_an_unreadable_gold_does_not_apply(gold):
    assert math_answer(["18"], answer=[gold], timeout=60) == [None]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    number=st.integers(-(10**9), 10**9),
    error=st.sampled_from([0, 1, -10]),
    form=st.sampled_from(["{}", "Add 3.\n#### {:,}", r"Of 7, \boxed{{{}}}.", "From 2 we get **{:,}**.", "It is ${}$"]),
)
def test_a_whole_number_is_judged_alike_in_every_form(number, error, form):
    completion = [{"role": "assistant", "content": form.format(number + error)}]
    assert math_answer([completion], answer=[f"#### {number}"], timeout=60) == [float(error == 0)]


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def in_asyncio(call):
    async def main():
        return call()

    return asyncio.run(main())


@pytest.mark.parametrize("run", [lambda call: call(), in_thread, in_asyncio], ids=["main", "thread", "asyncio"])
def test_the_deadline_holds_wherever_it_is_called(run):
    logged = {}

    def call():
        return math_answer([ENDLESS, "18"], answer=["18", "18"], timeout=1, log_metric=logged.__setitem__)

    assert run(call) == [None, 1.0]
    assert logged == {"rewards/math_answer/timeouts": 1}


def test_threads_do_not_get_each_others_scores():
    def call(number):
        return math_answer([str(n) for n in range(20)], answer=[number] * 20, timeout=60).index(1.0)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, range(4))) == list(range(4))
