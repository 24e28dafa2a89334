from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_copt.evaluation.graders.grader import Grader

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
    ],
    "exact": [
        ("  **Paris**. ", "paris", True),
        ("The answer is: New  York.", "New York", True),
        ("Zoe\u0308", "Zoë", True),
        ("Not Paris", "Paris", False),
        ("7", "007", False),
    ],
}


@pytest.mark.parametrize(("kind", "reply", "answer", "right"), [(k, *case) for k in CASES for case in CASES[k]])
def test_grades(kind, reply, answer, right):
    assert Grader(kind).correct(reply, answer) is right


def test_a_choice_may_be_given_by_its_text():
    assert Grader("choice").correct("The answer is Paris.", "B", ["Rome", "Paris"])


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


def test_a_function_from_a_file_is_named_by_its_code(tmp_path):
    (path := tmp_path / "grade.py").write_text("def same(reply, answer): return reply[0] == answer[0]")
    first = Grader(f"{path}:same")
    assert first.correct("apple", "ant")
    assert not first.correct("apple", "bee")
    assert Grader(f"{path}:same").name == first.name
    path.write_text("def same(reply, answer): return reply[1] == answer[1]")
    assert Grader(f"{path}:same").name != first.name
    assert Grader("operator:eq").correct("a", "a")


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
