import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.rewards import math_answer

SOLUTION = "She sells 16 - 7 = <<16-7=9>>9 eggs for 9 * 2 = $<<9*2=18>>18.\n#### 18"
ENDLESS = r"\boxed{9^{9^{9^{9}}}}"

EQUAL = [
    ("18", SOLUTION),
    (r"It is $-\boxed{18}$", "-18"),
    ("Steps:\n" + r"- \boxed{x = 18}", "18"),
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
    ("The answer is Monday.", r"\text{Monday}"),
    (r"\boxed{\text{No}}", "no"),
    # Numbers
    (r"\boxed{12500}", "12 500"),
    (r"\boxed{1000}", "1\N{NO-BREAK SPACE}000"),
    (r"\boxed{15\,000}", "15000"),
    ("It is 10080.", r"10,\!080"),
    (r"\boxed{1{,}234}", "1234"),
    ("Rs. 1,00,000", "100000"),
    ("It is 3 million.", "3,000,000"),
    (r"\boxed{1.8 \text{ billion}}", "1800000000"),
    (r"\boxed{0.\overline{3}}", "1/3"),
    ("2½", "2.5"),
    (r"\boxed{-1\frac{1}{2}}", "-1.5"),
    (r"\boxed{6.02 \times 10^{23}}", "602000000000000000000000"),
    ("It is 4.5 \N{MULTIPLICATION SIGN} 10³³ joules.", "4.5e33"),
    (r"\boxed{3e-2}", "3e - 2"),
    (r"\boxed{1+2e}", "$2e+1$"),
    ("3e-2", "0.03"),
    (r"\boxed{25}", "025"),
    (r"\boxed{50\%}", "0.5"),
    ("It is negative 5.", "-5"),
    # Formulas
    ("The answer is 3√5.", r"3\sqrt{5}"),
    ("So the area is 4π cm².", r"4\pi"),
    ("We get 2x + 3.", "3+2x"),
    ("sqrt(2)/2", r"\frac{\sqrt2}{2}"),
    (r"\boxed{7-i}", r"$7-\mathrm{i}$"),
    (r"\boxed{2ab}", "2 a b"),
    (r"\boxed{\frac{1}{3} \approx 0.33}", r"\frac13"),
    ("So 10/3 ≈ 3.33", "3.33"),
    ("She makes 9 x 2 = 18 dollars", "18"),
    (r"\boxed{x > 3}", r"(3, \infty)"),
    (r"\boxed{\left( -\infty, 2 \right] \cup (3, 4)}", r"(-\infty,2]\cup(3,4)"),
    (r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix}1\\1/2\end{pmatrix}"),
    (r"\boxed{\sin x + \log_2 8}", r"3+\sin(x)"),
    (r"\boxed{f(x) = x^2}", "f(x)=x^{2}"),
    (r"\boxed{3:4}", r"\frac{3}{4}"),
    (r"\boxed{52_8}", "52_{8}"),
    (r"\boxed{bc+ab+ca}", "ab+bc+ca"),
    (r"\boxed{-1 + nm}", "mn-1"),
    (r"\boxed{2\lambda}", "2λ"),
    # Units
    (r"\boxed{12.5\%}", "12.5"),
    (r"\boxed{0.125}", r"12.5\%"),
    (r"\boxed{1/3}", r"33\frac{1}{3}\%"),
    (r"\boxed{5}", r"5 \mathrm{~A}"),
    (r"\boxed{14}", "14 (pears)"),
    (r"\boxed{45°}", "45"),
    (r"\boxed{45}", r"45^\circ"),
    ("<answer>24 km/h</answer>", "24"),
    (r"\boxed{9.8}", r"$9.8 \mathrm{~m} / \mathrm{s}^{2}$"),
    (r"\boxed{864 \mbox{ inches}^2}", "864 square inches"),
    (r"\boxed{5 \text{ centimeters}}", "5cm"),
    ("The rope is 5m.", "5"),
    ("It is 20°C today.", "20"),
    ("He came 12th.", "12"),
    (r"\boxed{4:30 \text{ PM}}", r"\text{4:30 p.m.}"),
    ("It takes 4 hours + 6 hours = 10 hours", "10"),
    # Choices
    ("The answer is B.", "B"),
    ("**Answer: (B)** Paris", "(B)"),
    (r"\boxed{\textbf{(B)}\ 12}", r"\text{(B)}"),
    (r"\boxed{\textbf{(B)}\ 12}", "12"),
    (r"\boxed{12}", r"\textbf{(B) }12"),
    (r"\boxed{B}", "B. 12"),
    ("A is too small. So option C is correct.", "C"),
    ("故选B。", "B"),
    ("The correct option is (b).", "B"),
    ("The answer is B since 3 is odd.", "B"),
    # Several parts
    (r"\boxed{3} and \boxed{-1}", "-1, 3"),
    ("The roots are x = 3 or x = -1.", "-1, 3"),
    (r"\boxed{y = 2, x = 1}", "x=1, y=2"),
    (r"\boxed{(1, 2)}", "x=1, y=2"),
    (r"\boxed{3, 4}", "(a) 3 cm (b) 4 cm"),
    (r"\boxed{\{1,2,3\}}", "3,2,1"),
    (r"\boxed{(100, 200)}", "(100,200)"),
    (r"\boxed{2, 1}", ["$1$", "$2$"]),
    # Containers
    (r"With 3 added, \fbox{8} after 2 steps.", "8"),
    (r"$\boxed 8$ after 2 steps", "8"),
    ("<|begin_of_box|>8<|end_of_box|> after 2 steps", "8"),
    (r"\boxed{5}, which was a slip. It is \boxed{7}.", "7"),
    (r"\boxed{\text{The answer is 18}}", "18"),
    (r"\boxed{18}", ["18"]),
    (r"\boxed{0.5}", r'["\\frac{1}{2}"]'),
    (r"\boxed{18}", {"style": "rule", "ground_truth": "18"}),
    (r"\boxed{18}", "The answer is 18."),
    ("She has 3 + 15 = <<3+15=18>>18 eggs\nA: 18", SOLUTION),
    ("To answer this, add 3 to 15.\nOn day 3, 18 are left.", "18"),
    ("It is 18, not 17.", "18"),
    # Other languages
    ("答案是18个。", "18"),
    ("所以一共有\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT EIGHT}个苹果。", "18个"),
    ("Die Antwort ist 1,5 Meter nach 3 Tagen.", "1.5"),
    ("Il y a donc 12 500 élèves.", "12500"),
    ("Das sind 1.234,5 Euro.", "1234.5"),
    ("Ответ: 18 рублей", "18"),
    ("الجواب هو ١٨", "18"),
    ("정답은 18입니다.", "18"),
]
UNEQUAL = [
    (r"-\boxed{18}", "18"),
    (r"\boxed{2x = 18}", "18"),
    (r"\boxed{x + 3 = 18}", "18"),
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
    ("-0.0000001", "0.0000001"),
    (r"\boxed{512}", "12 500"),
    (r"\boxed{12 500}", "512"),
    (r"\boxed{1 2}", "3"),
    (r"\boxed{2(3)}", "5"),
    (r"\boxed{3e-2}", "0.03"),
    (r"\boxed{on}", "no"),
    (r"\boxed{2:15}", "4:30"),
    (r"\boxed{4:30 \text{ AM}}", "4:30 pm"),
    (r"\boxed{52_9}", "52_8"),
    (r"\boxed{2024-01-02}", "2021"),
    (r"\boxed{0.3}", r"0.\overline{3}"),
    ("It is 3².", "32"),
    # A part of the value is not the value.
    ("The answer is 3√5", "3"),
    ("The answer is 3√5", "5"),
    ("The answer is 3 + 2i", "3"),
    ("The answer is 3x", "3"),
    ("It is x + 3", "3"),
    ("It is 3 π", "3"),
    ("The answer is 3 million", "3"),
    ("It is 3 and a half", "3"),
    ("It is the square root of 3", "3"),
    ("It is 18 cm^2", "2"),
    (r"\boxed{7}", r"$7-\mathrm{i}$"),
    (r"\boxed{2}", "2ab"),
    (r"\boxed{2}", "2m"),
    (r"\boxed{4t}", "4"),
    (r"\boxed{5 \text{ m}}", "5 cm"),
    (r"\boxed{x > 3}", "3"),
    (r"\boxed{x \ne 3}", "3"),
    (r"\boxed{1}", ["1", "2"]),
    (r"\boxed{(2, 1)}", "x=1, y=2"),
    (r"\boxed{x=2, y=1}", "x=1, y=2"),
    (r"\boxed{4, 3}", "(a) 3 (b) 4"),
    (r"\boxed{[1, 2)}", "[1, 2]"),
    (r"\boxed{0.5\%}", "0.5"),
    (r"\boxed{3 \text{ cm}^2}", "3 cm"),
    (r"\boxed{2}", "2λ"),
    (r"\boxed{4}", "x=3 y=4"),
    ("It is >3", "3"),
    ("It is 2 thirds", "2"),
    ("It is 3 times 4", "4"),
    ("The answer is 17 to 18", "17"),
    ("The answer is 2 hours 30 minutes", "2"),
    ("A. 3\nB. 4\nC. 5", "A"),
    ("A. 3\nB. 4\nC. 5", "C"),
    # Guesses and answers that were taken back
    ("<think>It might be 21", "21"),
    (r"<think>Perhaps \boxed{21}, although", "21"),
    (r"[THINK]Perhaps \boxed{21}", "21"),
    (r"We have 21, so \boxed{21", "21"),
    (r"We have 21, so \boxed{\nonsense{}}", "21"),
    (r"\boxed{5}, which was a slip. It is \boxed{7}.", "5"),
    (r"\boxed{5}. That is wrong: the correct answer is 7.", "5"),
    (r"It is \boxed{17}, or maybe \boxed{18}", "18"),
    (r"\boxed{18 \text{ or more}}", "18"),
    ("The answer is 17 or 18.", "17"),
    ("It is 17 apples or maybe 18 apples.", "18"),
    ("The answer is not 18.", "18"),
    ("The answer is C.", "B"),
    ("The answer is B or C.", "B"),
    ("The answer is B or C.", "C"),
    (r"\boxed{(A), (B)}", "A"),
    ("Answer: A cat would pick C.", "A"),
    ("It is not B.", "B"),
    ([{"role": "assistant", "content": "Let me see."}, {"role": "tool", "content": "18"}], "18"),
]


@pytest.mark.parametrize(("completion", "gold"), EQUAL)
def test_equal_answers_score_one(completion, gold):
    assert math_answer([completion], answer=[gold], timeout=60) == [1.0]


@pytest.mark.parametrize(("completion", "gold"), UNEQUAL)
def test_different_answers_score_zero(completion, gold):
    assert math_answer([completion], answer=[gold], timeout=60) == [0.0]


@pytest.mark.parametrize(
    "gold",
    [
        *(None, "", float("nan"), [], {"style": "rule"}, "N/A", "see the appendix", r"\frac{"),
        *(
            "1,8",
            "2024-01-02",
            "1/2/2024",
            "20-2",
            "10 8",
            "3°15'",
            "1.8...",
            "multiples of 18",
            "18 or more",
            "3 hours 18 minutes",
        ),
    ],
)
def test_an_unreadable_gold_does_not_apply(gold):
    assert math_answer(["18"], answer=[gold], timeout=60) == [None]


@settings(max_examples=40)
@given(
    number=st.integers(-(10**9), 10**9),
    error=st.sampled_from([0, 1, -10]),
    form=st.sampled_from(["{}", "Add 3.\n#### {:,}", r"Of 7, \boxed{{{}}}.", "From 2 we get **{:,}**.", "It is ${}$"]),
)
def test_a_whole_number_is_judged_alike_in_every_form(number, error, form):
    completion = [{"role": "assistant", "content": form.format(number + error)}]
    assert math_answer([completion], answer=[f"#### {number}"], timeout=60) == [float(error == 0)]


def grouped(number, separator, point="."):
    return f"{number:,f}".translate({ord(","): separator, ord("."): point})


SPELLINGS = [
    lambda number: f"{number:f}",
    lambda number: f"{number:f}".replace("-", "\N{MINUS SIGN}"),
    lambda number: f"{number:.8f}",
    lambda number: f"{number:.12e}",
    lambda number: r"{} \times 10^{{{}}}".format(*f"{number:.12e}".replace("+", "").split("e")),
    lambda number: "{}/{}".format(*number.as_integer_ratio()),
    lambda number: r"\dfrac{{{}}}{{{}}}".format(*number.as_integer_ratio()),
    *(partial(grouped, separator=one) for one in (",", " ", "\N{NARROW NO-BREAK SPACE}", r"\,", "{,}", r",\!", "'")),
]
GOLD_FORMS = ["{}", "${}$", "Add 3.\n#### {}", "{} (pears)", r"{} \text{{ cm}}^2"]
ANSWER_FORMS = [
    "{}",
    r"Of 7, \boxed{{{}}}.",
    "From 2 we get **{}** apples.",
    "The answer is {}. It took 3 steps.",
    "答案是{}。",
]
decimals = st.builds(
    lambda digits, places: Decimal(digits).scaleb(-places), st.integers(-(10**9), 10**9), st.integers(0, 5)
)


@settings(max_examples=100)
@given(
    number=decimals,
    other=decimals,
    spellings=st.tuples(*[st.sampled_from(SPELLINGS)] * 2),
    gold_form=st.sampled_from(GOLD_FORMS),
    answer_form=st.sampled_from(ANSWER_FORMS),
)
def test_a_number_equals_its_other_spellings_and_no_different_number(number, other, spellings, gold_form, answer_form):
    gold = gold_form.format(spellings[0](number))
    numbers = [number, other, -number, number + Decimal("0.00001"), number * 1000, number % 1000, number // 1000]
    completions = [answer_form.format(spellings[1](one)) for one in numbers]
    expected = [float(one == number) for one in numbers]
    assert math_answer(completions, answer=[gold] * len(numbers), timeout=60) == expected, (gold, completions)


@pytest.mark.parametrize("loop", ["1", "1, ", "1+", "answer is ", "\\("])
def test_a_completion_that_loops_is_wrong_and_no_time_out(loop):
    assert math_answer(["So " + loop * 10_000], answer=["18"], timeout=60) == [0.0]


def test_the_gold_may_be_a_field_of_a_column():
    cells = [{"given": "18"}, {"given": "17"}, None]
    assert math_answer(["18"] * 3, column="extra.given", extra=cells, timeout=60) == [1.0, 0.0, None]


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
