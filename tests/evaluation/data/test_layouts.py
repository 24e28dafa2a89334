"""Data in the layouts in which it is published. Each loads rightly, or is refused with a flag that works."""

import pytest

from hf_copt.evaluation.data import DataOptions, Problems

STORY = "The Zorb calendar has weeks of nine days."
GASES = ["Argon", "Neon", "Tin"]


def only(row, **options):
    (problem,) = Problems([row], DataOptions(**options))
    return problem


@pytest.mark.parametrize(
    "row",
    [
        {"answer": ["Mumbai", "Bombay"]},
        {"answers": {"text": ["Mumbai", "Bombay", "Mumbai"], "answer_start": [3, 9, 3]}},
        {"answers": [{"text": "Mumbai", "answer_start": 3}, {"text": "Bombay", "answer_start": 9}]},
        {"answer": {"aliases": ["Bombay", "Mumbai"], "value": "Mumbai", "type": "entity"}},
        {"golden_answers": ["Mumbai", "Bombay"]},
        {"reward_model": {"ground_truth": {"target": ["Mumbai", "Bombay"]}}, "extra_info": {"answer": "It is Mumbai"}},
        {"answer": None, "label": ["Mumbai", "Bombay"]},
        {"answer": "Mumbai", "answer_aliases": ["Bombay"]},
        {"possible_answers": '["Mumbai", "Bombay"]'},
        {"answers": "['Mumbai' 'Bombay']"},
    ],
)
def test_accepted_answers(row):
    problem = only({"question": "Which city?"} | row)
    assert (problem.answer, problem.other_answers) == ("Mumbai", ["Bombay"])


def test_a_list_in_a_table_is_accepted_answers_or_one_value_as_the_user_says(tmp_path):
    def read(column, **options):
        (path := tmp_path / "a.csv").write_text(f"question,{column}\nq,\"['a', 'b']\"\n")
        (problem,) = Problems(path, DataOptions(**options))
        return [problem.answer, *problem.other_answers]

    assert (read("answers"), read("answer", answer_column="answer")) == (["a", "b"], ["['a', 'b']"])
    with pytest.raises(ValueError, match="one value or several accepted ones"):
        read("answer")


@pytest.mark.parametrize("answer", ["AC", "C, A", "A and C", "a;c", ["A", "C"], ["Tin", "Argon"], "['A', 'C']"])
def test_several_right_choices(answer):
    problem = only({"question": "Which?", "options": GASES, "label": answer, "answer": None})
    assert problem.answer == "A, C"
    assert problem.question.endswith("all the correct choices.")


def test_a_choices_own_text_is_not_several_letters():
    assert only({"question": "Which?", "options": ["DC", "AB", "AC"], "answer": "AC"}).answer == "C"


@pytest.mark.parametrize(
    ("row", "numbers"),
    [
        (
            {"question": {"stem": "Which?", "choices": [{"text": g, "label": str(n)} for n, g in enumerate(GASES, 1)]}},
            None,
        ),
        ({"question_stem": "Which?", "choices": {"text": GASES, "label": ["1", "2", "3"]}}, None),
        ({"question": "Which?", **dict(zip(("answerA", "answerB", "answerC"), GASES, strict=True))}, "from-1"),
        ({"question": "Which?", **dict(zip(("opa", "opb", "opc"), GASES, strict=True))}, "from-1"),
        ({"question": "Which?", **{f"Option {n}": gas for n, gas in enumerate(GASES, 1)}}, "from-1"),
        ({"question": "Which?", "endings": GASES}, "from-1"),
    ],
)
def test_choices_reach_the_model(row, numbers):
    problem = only(row | {"answerKey": "2"}, choice_numbers=numbers)
    assert (problem.choices, problem.answer) == (GASES, "B")
    assert problem.question.startswith("Which?\n\nA. Argon\nB. Neon\nC. Tin\n")


@pytest.mark.parametrize(
    "wrong",
    [
        {"Incorrect Answer 1": "Neon", "Incorrect Answer 2": "Tin"},
        {"distractor1": "Neon", "distractor2": "Tin"},
        {"incorrect_answers": ["Neon", "Tin"]},
    ],
)
def test_a_right_answer_is_shuffled_among_the_wrong_ones(wrong):
    rows = [{"Question": f"Which {n}?", "Correct Answer": "Argon", **wrong} for n in range(20)]
    problems = list(Problems(rows, DataOptions()))
    assert {problem.choices["ABC".index(problem.answer)] for problem in problems} == {"Argon"}
    assert {problem.answer for problem in problems} == set("ABC")
    ungraded = Problems(rows, DataOptions(ignore_answers=True))
    assert [(each.messages, each.answer) for each in ungraded] == [(each.messages, None) for each in problems]


@pytest.mark.parametrize(
    "row",
    [
        {"context": STORY, "question": "Days?"},
        {"Body": STORY, "Question": "Days?"},
        {"prompt": "Days?", "contexts": [STORY]},
        {"inputs": {"question": "Days?", "passage": STORY}},
        {"context": STORY, "question": f"{STORY}\n\nDays?"},
        {"context": None, "question": f"{STORY}\n\nDays?"},
    ],
)
def test_the_context_is_sent_once(row):
    problems = Problems([row], DataOptions())
    assert ([problem.question for problem in problems], problems.reading_cautions) == ([f"{STORY}\n\nDays?"], [])


def test_code_is_sent_with_its_input():
    for given in ("[1]", ""):
        problem = only({"code": "def f(*x):\n    return 1", "input": given, "output": "1"})
        assert problem.question.endswith(f"def f(*x):\n    return 1\n\nInput:\n{given}".strip())


def test_the_first_of_several_turns_is_the_question():
    rows = [{"turns": ["One?", "Two?"]}, {"turns": ["Three?", "Four?"], "reference": ["3", "4"]}]
    assert [(each.question, each.answer) for each in Problems(rows, DataOptions())] == [
        ("One?", None),
        ("Three?", None),
    ]
    assert only(rows[1], answer_column="reference").other_answers == []


@pytest.mark.parametrize(
    ("row", "message", "remedy", "seen"),
    [
        ({"text": STORY}, "not see 'text'.*--template \"{text} {prompt}\"", {"template": "{text} {prompt}"}, STORY),
        ({"code": "def f():\n  pass"}, 'not see .*--question-column "prompt"', {"question_column": "prompt"}, "Which?"),
        ({"gases": GASES, "answer": "B"}, "not see 'gases'.*--choices-column", {"choices_column": "gases"}, "B. Neon"),
        ({"email": "Meet at 5."}, "not see 'email'", {"template": "{email} {prompt}"}, "Meet at 5."),
        ({"pages": {"wiki": [STORY]}}, "not see 'pages'", {"template": "{pages} {prompt}"}, STORY),
        ({"options": "a ) Tin , b ) Neon"}, "--template", {"template": "{prompt} {options}"}, "b ) Neon"),
        *(
            (demand, 'not be held to .*--question-column "prompt"', {"question_column": "prompt"}, "Which?")
            for demand in (
                {"response_format": {"type": "json_object"}},
                {"text": {"format": {"type": "json_schema"}}},
                {"tool_choice": "required"},
                {"stop": ["x"]},
            )
        ),
        (
            {"mc_targets": {"choices": GASES, "labels": [0, 1, 0]}},
            "hold choices",
            {"choices_column": "mc_targets.choices"},
            "Tin",
        ),
    ],
)
def test_a_question_that_may_lack_a_part_is_refused_with_a_flag_that_works(row, message, remedy, seen):
    with pytest.raises(ValueError, match=message):
        only(row | {"prompt": "Which?"})
    assert seen in only(row | {"prompt": "Which?"}, **remedy).question


def test_naming_an_unusual_question_column_does_not_drop_its_context():
    row = {"Frage": "Days?", "Lesetext": STORY}
    with pytest.raises(ValueError, match=r"""not see 'Lesetext'.*say so with --template "{Frage}\""""):
        only(row, question_column="Frage")
    assert only(row, template="{Frage}").question == "Days?"


@pytest.mark.parametrize("options", [{}, {"question_column": "instruction"}])
def test_an_instruction_is_sent_with_its_input(options):
    row = {"instruction": "Translate.", "input": "Hello", "output": "Salut"}
    problem = only(row | {"text": "Task: Translate.\nInput: Hello\nResponse: Salut"}, **options)
    assert (problem.question, problem.answer, problem.unsent) == ("Translate.\n\nHello", "Salut", [])


@pytest.mark.parametrize(
    "row",
    [
        {"options": ["A)Argon", "B)Neon", "C)Tin"], "correct": "B", "rationale": STORY},
        {"opa": "Argon", "opb": "Neon", "opc": "Tin", "cop": 1, "exp": STORY},
        {"choices": str(GASES), "answer_index": 1},
        {"choices": "['Argon' 'Neon'\n 'Tin']", "answer": 1},
        {"answer0": "Argon", "answer1": "Neon", "answer2": "Tin", "label": 1},
        {"ans0": "Argon", "ans1": "Neon", "ans2": "Tin", "label": 1},
    ],
)
def test_the_right_choice_under_its_other_names(row):
    problem = only({"question": "Which?"} | row, choice_numbers="from-0")
    assert (problem.choices, problem.answer) == (GASES, "B")


@pytest.mark.parametrize("cell", [{"choices": GASES, "labels": [1, 0, 0]}, {"Argon": 1.0, "Neon": 0, "Tin": 0}])
def test_choices_that_carry_their_scores(cell):
    rows = [{"question": f"Which {n}?", "scores": cell} for n in range(20)]
    problems = list(Problems(rows, DataOptions(choices_column="scores")))
    assert {problem.choices["ABC".index(problem.answer)] for problem in problems} == {"Argon"}
    assert {problem.answer for problem in problems} == set("ABC")


@pytest.mark.parametrize(
    ("row", "message", "column", "answer"),
    [
        ({"answer": None, "answer_number": 4}, "'answer_number' may", "answer_number", "4"),
        ({"label": 1}, "number classes", "label", "1"),
        ({"answer": "Tin", "label": 0}, "rate another column", "answer", "Tin"),
        ({"Best Answer": "Tin", "Correct Answers": "Tin; Lead"}, "several accepted", "Best Answer", "Tin"),
    ],
)
def test_a_doubtful_column_of_answers_must_be_named(row, message, column, answer):
    row = {"question": "Which?"} | row
    with pytest.raises(ValueError, match=f"{message}.*--answer-column"):
        only(row)
    assert (only(row, answer_column=column).answer, only(row, ignore_answers=True).answer) == (answer, None)


def test_a_spare_column_does_not_stand_in_for_one_blank_cell():
    rows = [{"question": "q", "answer": answer, "label": "hard"} for answer in ("1", None)]
    with pytest.raises(ValueError, match=r"row 2: the answer is in 'label'.*--answer-column"):
        Problems(rows, DataOptions())


@pytest.mark.parametrize("answer", ["1 250,5", "1\u202f250,5", "1'250,5", "1.250,5", "12,500 €", "-0,5", "1,5E-03"])
def test_a_comma_in_a_spreadsheets_number_is_not_guessed_at(tmp_path, answer):
    (path := tmp_path / "a.csv").write_text(f"question;answer\nq;{answer}\n", encoding="utf-8")
    with pytest.raises(ValueError, match="line 2: the comma"):
        Problems(path, DataOptions())


def test_a_template_needs_one_cell_with_text():
    template = "{subject}: {body}"
    assert only({"subject": "Late", "body": "", "id": 1}, template=template).messages[-1]["content"].startswith("Late:")
    with pytest.raises(ValueError, match="every column of --template is empty"):
        only({"subject": " ", "body": None, "id": 1}, template=template)
