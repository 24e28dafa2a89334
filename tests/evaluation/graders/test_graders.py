import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_copt.evaluation.graders.grader import Grader, Pair

CASES = {
    "math": [
        ("It is 7.", "007", True),
        ("The answer is 007.", "7", True),
        ("It is 1/2.", "0.5", True),
        ("0.5", "1/2", True),
        ("So she has $1,005 left.", "First 5 * 201 = 1005\n#### 1,005", True),
        ("So she has $1,005 left.", "15", False),
        ("so 1.05", "1.5", False),
        ("#### Step 1\nAdd 3 and 4.\n#### 7", "7", True),
        ("3 + 4 = 7, and the answer is 8.", "7", False),
        (r"Hence $\boxed{\dfrac{\sqrt2}{2}}$, of 3 cases.", r"\frac{1}{\sqrt{2}}", True),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", True),
        (r"\boxed{(\pi/2, 3)}", r"\left( 3, \frac{\pi}{2} \right)", False),
        ("18", "18 dollars", True),
        ("1000", "1e3", True),
        ("1.5", "1 1/2", True),
        ("-3", "3", False),
        ("the total is 9", "So the answer is 9.", True),
        ("Yes.", "yes", True),
        ("no", "on", False),
        ("", "0", False),
        ("1.6e-19", "3.2e-19", False),
        (r"\boxed{1.6 \times 10^{-19}}", "16e-20", True),
        ("It is 1.6 \u00d7 10⁻¹⁹ C.", "1.6e-19", True),
        (r"\boxed{\frac{1}{10^{20}}}", r"\frac{2}{10^{20}}", False),
        ("(0.0000002, 1)", "(0.0000001, 1)", False),
        ("0.333333", "1/3", True),
        ("20-25", "10-15", False),
        ("2023-01-04", "2024-01-05", False),
        ("We leave at 3:45.", "3:45", True),
        ("The answer is 5 million.", "5", False),
        (r"\boxed{2.5 \text{ million}}", "2,500,000", True),
        ("The answer is 2π.", "2", False),
        ("The answer is 2π.", r"2\pi", True),
        ("The side is √2 long.", r"\sqrt{2}", True),
        ("The answer is sqrt(2).", r"\sqrt{2}", True),
        ("pi/2", r"\frac{\pi}{2}", True),
        ("The answer is 2**3.", "8", True),
        (r"\boxed{2{,}5}", "2.5", True),
        ("It's 25 percent.", "0.25", True),
        ("So she has 18 eggs (after 3 days).", "18", True),
        ("The answer is 9 eggs + 6 eggs = 15 eggs.", "15", True),
        ("The answer is 10².", "100", True),
        ("The answer is \u22125.", "-5", True),
        ("The balance is -$5 now.", "-5", True),
        ("It takes 2½ hours.", "2.5", True),
        (r"**Total:** \$4{,}250", "4250", True),
        (r"\boxed{4\,250}", "4,250", True),
        ("Es kostet 4\u202f250 €.", "4250", True),
        ("Das ergibt 2,5 Liter.", "2.5", True),
        ("所以一共有18个。", "18", True),
        ("الجواب هو ١٨", "18", True),
        ("The point is (3, 4).", "(3,4)", True),
        ("The answer is (1,250).", "1250", False),
        ("The answer is 18 (9 eggs at 2 each).", "18", True),
        ("She has **18** eggs after 3 days.", "18", True),
        ("So 9 + 6 = 15 of the 24 litres are water.", "15", True),
        ("The answer is 3 and 4.", "3", False),
        (r"So $x = \boxed{1}$ or $\boxed{2}$.", "2", False),
        (r"$\boxed{1}$ and $\boxed{2}$", "2, 1", True),
        ('{"answer": 42}', "42", True),
        ("<answer>42</answer> That took 3 steps.", "42", True),
        ("The answer is yes.", "yes", True),
        ("90°", "90", True),
        ("5", "€5", True),
        ("60", "60 km/h", True),
        ("It's 25 percent.", "25%", True),
        ("There are 12 eggs. I hope this answer is helpful!", "12", True),
        ("The answer is 1.2 billion dollars.", "1200000000", True),
        (r"\boxed{18 dollars}", "18", True),
        ("The answer is not 5.", "5", False),
    ],
    "choice": [
        ("B", "B", True),
        ("(b)", "B", True),
        ("B. Paris", "b", True),
        ("A is tempting, but the answer is **C**.", "C", True),
        ("Answer: A", "A", True),
        ("The answer is A because of the Moon.", "A", True),
        ("The answer is a city, so (D).", "D", True),
        ("A good guess would be Paris.", "A", False),
        ("I think option B fits.", "B", True),
        (r"\boxed{\text{D}}", "D", True),
        ("The answer is Berlin.", "B", False),
        ("The correct option is B. Option A is wrong.", "B", True),
        ("The correct choice is **B**.\n\n- Option A is in France.\n- Option C is in Italy.", "B", True),
        ("B is the correct answer.", "B", True),
        ("I choose B.", "B", True),
        ("B - London", "B", True),
        ("A) too small\nB) too large\nC) fits\nAnswer: C", "C", True),
        ("Its stiffness is \\boxed{E = 200 GPa}.\nAnswer: C", "C", True),
        *((f"Answer: {letter}", "C", True) for letter in (r"\(C\)", r"$\text{C}$", r"\textbf{C}", "`C`", "_C_")),
        ('{"answer": "C"}', "C", True),
        ("<answer>C</answer>", "(C)", True),
        ("答案\uff1aC", "C", True),
        ("铁是金属\uff0c所以选C。", "C", True),
        ("正解は\uff23です。", "C", True),
        ("A resposta é C.", "C", True),
        ("C'est la réponse A parce que le fer conduit.", "A", True),
        ("Правильный ответ — C.", "C", True),
        ("It is not A.", "A", False),
    ],
    "exact": [
        ("  **Paris**. ", "paris", True),
        ("The answer is: New  York.", "New York", True),
        ("Zoe\u0308", "Zoë", True),
        ("Not Paris", "Paris", False),
        ("7", "007", False),
        (r"So it is \boxed{\text{Paris}}.", "Paris", True),
        ('{"answer": "Paris"}', "Paris", True),
        ("C#", "C", False),
    ],
}


@pytest.mark.parametrize(("kind", "reply", "answer", "right"), [(k, *case) for k in CASES for case in CASES[k]])
def test_grades(kind, reply, answer, right):
    assert Grader(kind).correct(reply, answer) is right


def test_a_choice_may_be_given_by_its_text():
    assert Grader("choice").correct("The answer is Paris.", "B", ["Rome", "Paris"])
    assert Grader("choice").correct("It must be Paris, I think.", "B", ["Rome", "Paris"])
    assert Grader("choice").correct("I think it is Vitamin C.", "A", ["Vitamin C", "Iron", "Zinc"])


@pytest.mark.parametrize(
    ("kind", "reply", "answer"),
    [
        ("math", "I cannot work that out.", "7"),
        ("math", r"\boxed{9^{9^{9^9}}}", "7"),
        ("math", r"\boxed{3 +* \frac}", "7"),
        ("choice", "A good guess is hard to make.", "A"),
        ("choice", "The answer is A or B.", "A"),
        ("choice", "A) too small\nB) too large", "A"),
        ("math", "It costs $5 and then $7.", "7"),
        ("exact", "The capital of France has long been Paris.", "Paris"),
        ("exact", "You can return it within a month.", "Returns are accepted for thirty days after delivery."),
    ],
)
def test_a_reply_with_no_answer_to_read_is_neither_right_nor_wrong(kind, reply, answer):
    assert Grader(kind).verdict(Pair(reply, answer, True)) is None


def test_an_odd_answer_among_letters_is_compared_as_text():
    assert Grader("choice").correct("Answer: none of these", "None of these")


def test_replies_agree_by_their_results():
    grader = Grader("math")
    assert grader.agree("It makes 12 in all.", r"3 * 4 gives $\boxed{12}$")
    assert not grader.agree("It makes 12 in all.", "It makes 13 in all.")
    assert not grader.agree("I cannot say.", "Nobody knows.")
    assert not grader.agree("", "")


def test_a_regex_takes_the_last_match_and_leaves_a_bare_answer_alone():
    grader = Grader("exact", r"<(\w+)>")
    assert grader.correct("<cat>, or rather <dog> 3", "dog")
    assert not grader.correct("dog", "dog")
    assert not Grader("math", r"\d+").correct("2", "1/2")


def test_a_function_gets_the_indentation_and_if_it_asks_the_row(tmp_path):
    (path := tmp_path / "grade.py").write_text("def same(reply, answer, row): return reply == row['indent'] + answer")
    assert Grader(f"{path}:same").verdict(Pair("  a\n", "a", True, row={"indent": "  "}))
    assert Grader(lambda reply, answer: reply == "  a\n  b", r"(?s)<\n(.*)>").correct("So <\n  a\n  b\n>", "x")
    assert Grader("operator:eq").correct("a", "a")


def test_mathematics_is_graded_without_signals_as_on_windows(monkeypatch):
    monkeypatch.delattr(signal, "SIGALRM", raising=False)
    assert Grader("math").correct(r"So it is \boxed{\frac{84}{2}}.", "42")


def test_bad_graders_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'math'"):
        Grader("maths")
    with pytest.raises(ValueError, match="not a regular expression"):
        Grader("exact", "(")
    with pytest.raises(ValueError, match="no function 'nothing'"):
        Grader("operator:nothing")
    with pytest.raises(ValueError, match="returned None"):
        Grader(lambda reply, answer: None).correct("a", "a")


def test_mathematics_is_graded_in_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(Grader("math").correct, "It is 3/4.", "0.75").result()
