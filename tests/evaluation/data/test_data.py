"""Data files, as people save them."""

import json
import sys
import tracemalloc

import pytest

from hf_copt.evaluation.data import DataOptions, Problems, records

ROWS = [("Zoë's code, please?", "007"), ('Half of "one"; what?', "1/2"), ("=1+1\n<script>", "2")]
CSV = 'question,answer\n"Zoë\'s code, please?",007\n"Half of ""one""; what?",1/2\n"=1+1\n<script>",2\n'
SEMICOLONS = 'question;answer\nZoë\'s code, please?;007\n"Half of ""one""; what?";1/2\n"=1+1\n<script>";2\n'
OBJECTS = [{"question": question, "answer": answer} for question, answer in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def read(tmp_path, name, content, **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Problems(path, DataOptions(**options))


def pairs(problems):
    return [(problem.messages[-1]["content"], problem.answer) for problem in problems]


SAME = {
    "clean.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.CSV": SEMICOLONS,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "blank-rows.csv": CSV.replace("007\n", "007\n\n,\n  \n") + ",\n",
    "title.csv": "Questions,\nWeek 3, with answers\n\n" + CSV,
    "title-and-semicolons.csv": "Questions\n" + SEMICOLONS,
    "header-case.csv": CSV.replace("question,answer", ' "Question", Expected Answer ,'),
    "joined.csv": CSV.replace("007\n", "007\nquestion,answer\n"),
    "tabs.tsv": 'Question\tAnswer\nZoë\'s code, please?\t007\nHalf of "one"; what?\t1/2\n"=1+1\n<script>"\t2',
    "clean.jsonl": LINES,
    "messy.jsonl": "\ufeff\r\n"
    + LINES.replace("\n", "\r\n\r\n").replace('"question"', '"Problem"').replace('"2"', "2"),
    "list.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"title": "Quiz", "data": OBJECTS}),
    "lines.json": LINES,
    "chats.json": json.dumps(
        [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in ROWS]
    ),
}


@pytest.mark.parametrize("file", SAME)
def test_a_file_however_saved_gives_the_clean_result(tmp_path, file):
    problems = read(tmp_path, file, SAME[file])
    assert pairs(problems) == ROWS
    assert problems.digest == Problems(OBJECTS, DataOptions()).digest


BAD = [
    ("a.csv", "question,answer\nq,1\nWhat, then?,2\n", "line 3: 3 cells under 2"),
    ("a.csv", "question,\nWhat, then?\n", "line 2: 2 cells under 1"),
    ("a.csv", 'Title\nquestion,answer\n"q,1\nr,2\n', "line 3: a quoted cell is malformed"),
    ("a.csv", "question,answer\nq,1\nr\n", "line 3: the answer is missing"),
    ("a.csv", "question,answer\n,1\n", "line 2: the question is empty"),
    ("a.csv", "question,answer\nq,1\né,2\n".encode("cp1252"), "line 3: this is not UTF-8"),
    ("a.csv", CSV.encode("utf-16"), "line 1: this is not UTF-8"),
    ("a.csv", "question;answer\nq;1,5\n", "line 2: the comma in the answer '1,5'"),
    ("a.csv", "question,answer\nq,2-Jan\n", "line 2: .* turned into a date"),
    ("a.csv", "Frage,Antwort\nq,1\n", "--question-column"),
    ("a.csv", "question,answer,Answer\nq,1,2\n", "line 1: two columns are called 'answer'"),
    ("a.csv", "question,answer\n", "no rows"),
    ("a.txt", "question\tanswer\n", "line 1: .* .tsv"),
    ("a.jsonl", '{"question": "q"}\n\n{"question": }\n', "line 3: invalid JSON"),
    ("a.jsonl", '{"question": "q", "prompt": "p"}\n', "line 1: each of .* --question-column"),
    ("a.jsonl", '{"question": "q", "answer": [1, 2]}\n', "line 1: the answer is a list"),
    ("a.jsonl", '{"question": "\\ud83d"}\n', "line 1: .* surrogate"),
    ("a.jsonl", '{"messages": [{"from": "human"}]}\n', "line 1: each message must be"),
    ("a.jsonl", '{"question": "q", "choices": [3, 1], "answer": 1}\n', "line 1: .* --choice-numbers"),
    ("a.jsonl", '{"question": "q", "choices": ["x", "y"], "answer": "C"}\n', "line 1: .* not one of the 2 choices"),
    ("a.jsonl", '{"question": "q", "choices": ["x", null, "z"]}\n', "line 1: choice B is empty"),
    ("a.jsonl", json.dumps(OBJECTS, indent=1), "line 1: this is a list of rows"),
    ("a.jsonl", "[" * 100_000, "line 1: the JSON is nested too deeply"),
    ("a.jsonl", "x" * (records.MAX_ROW_CHARACTERS + 1), "line 1: over 4,000,000 characters"),
    ("a.json", '[\n{"question": "q"},\n]', "line [23]: invalid JSON"),
    ("a.json", json.dumps(["x" * (records.MAX_ROW_CHARACTERS + 1)]), "row 1: over 4,000,000 characters"),
    ("a.jsonl", '{"question": "q", "tools": [1]}\n', "line 1: column 'tools' must hold"),
    ("a.parquet", "question", "not a readable Parquet file"),
    ("a.xlsx", "PK", "Save it as one of"),
]


@pytest.mark.parametrize(("file", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, file, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, file, content)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(FileNotFoundError, match="no file data/sums"):
        Problems("data/sums.csv", DataOptions())


def test_flags_name_other_columns(tmp_path):
    content = "Quiz\nFrage;Antwort;answer\nq;1;x\nr;2;y\n"
    assert pairs(read(tmp_path, "a.csv", content, question_column="frage", answer_column="Antwort", limit=1)) == [
        ("q", "1")
    ]
    with pytest.raises(ValueError, match="Did you mean 'Antwort'"):
        read(tmp_path, "a.csv", content, question_column="Frage", answer_column="Antwrt")


def test_answer_wins_over_solution_and_numbers_keep_their_spelling(tmp_path):
    assert pairs(read(tmp_path, "a.jsonl", '{"problem": "q", "solution": "s", "answer": 1.10}')) == [("q", "1.10")]


def test_system_and_instruction_join_the_chat(tmp_path):
    problems = read(tmp_path, "a.txt", "One, two?\n\nThree\n", system="Be brief.", instruction="Use digits.")
    assert (problems.count, problems.has_answers) == (2, False)
    assert next(iter(problems)).messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One, two?\n\nUse digits."},
    ]


@pytest.mark.parametrize(
    ("row", "numbers"),
    [
        ({"choices": ["3", "4"], "answer": "(b)"}, None),
        ({"choices": ["3", "4"], "answer": 1}, "from-0"),
        ({"choices": ["3", "4"], "answer": 2}, "from-1"),
        ({"options": '["3", "4"]', "answer": "4"}, "text"),
        ({"choices": {"text": ["3", "4"], "label": ["1", "2"]}, "answerKey": "2"}, None),
        ({"options": ["A)3", "B)4"], "answer": "B)4"}, None),
        ({"options": ["(a) 3", "(b) 4"], "answer": "b"}, None),
        ({"A": 3, "B": 4, "C": "", "Answer": "B"}, None),
    ],
)
def test_choices_in_their_usual_layouts(row, numbers):
    problems = Problems([{"question": "2 + 2?", **row}], DataOptions(choice_numbers=numbers))
    assert pairs(problems) == [("2 + 2?\n\nA. 3\nB. 4\n\nAnswer with the letter of the correct choice.", "B")]
    assert problems.kind == "choice"


def test_choices_that_the_question_lists_are_not_listed_again():
    row = {"question": "2 + 2? (A) 3 (B) 4", "choices": ["3", "4"], "answer": "B"}
    assert pairs(Problems([row], DataOptions(instruction="Pick."))) == [("2 + 2? (A) 3 (B) 4\n\nPick.", "B")]


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["A", "B", "A or C"], "choice"),
        (["(B)", "(K)"], "choice"),
        (["3", "4", "none"], "math"),
        (["Paris", "Rome", "1066"], "exact"),
        (["'a1'", "['2']", "3"], "exact"),
        (["We refund you within 5 days of getting the parcel back."] * 2, "exact"),
        ([None, None], "exact"),
    ],
)
def test_the_grader_suits_most_rows(answers, kind):
    rows = [{"question": "Where is order 1234?", "answer": each} for each in answers]
    assert Problems(rows, DataOptions()).kind == kind


def test_a_template_joins_columns_and_the_others_are_kept_or_pointed_out(tmp_path):
    content = (
        "ID,Body,Question,Lage,Answer\n7,Two of 9 go.,How many stay?,Auf dem Regal im Keller stehen neun Gläser,7\n"
    )
    alone = read(tmp_path, "a.csv", content, question_column="Question")
    assert '--template "{Lage} {Question}"' in alone.reading_cautions[0]
    problems = read(tmp_path, "a.csv", content, template=r"{body} {Question} Use \boxed{} or {{x}}.")
    assert pairs(problems) == [(r"Two of 9 go. How many stay? Use \boxed{} or {x}.", "7")]
    assert problems.reading_cautions == ["The model does not see 'Lage', which --template omits."]
    assert next(iter(problems)).columns["ID"] == "7"
    with pytest.raises(ValueError, match=r"line 2: .*'Bdy' for --template. Choose from: ID, Body"):
        read(tmp_path, "a.csv", content, template="{Bdy} {Question}")


def test_a_chat_with_tools_keeps_its_numbers_and_answers_with_a_call(tmp_path):
    def call(number):
        function = {"name": "find", "arguments": json.dumps({"id": number})}
        return {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": function}]}

    schema = {"name": "find", "parameters": {"type": "object", "maxProperties": 1}}
    result = {"role": "tool", "tool_call_id": "c", "content": {"moved_to": 2}}
    asked = {"role": "user", "content": [{"type": "text", "text": "Where?"}]}
    row = {"messages": [asked, call(1), result, call(2)], "tools": [schema]}
    (problem,) = read(tmp_path, "a.jsonl", json.dumps(row), instruction="Be brief.")
    assert problem.tools == [{"type": "function", "function": schema}]
    assert problem.messages[0]["content"] == "Where?\n\nBe brief."
    assert problem.messages[1]["tool_calls"][0]["function"]["arguments"] == {"id": 1}
    assert problem.messages[2] == result | {"content": '{"moved_to": 2}'}
    assert problem.answer == '<tool_call>{"name": "find", "arguments": {"id": 2}}</tool_call>'


def test_a_role_that_a_template_may_drop_is_refused_until_the_user_vouches_for_it():
    rows = [{"messages": [{"role": role, "content": "q"}]} for role in ("User", "critic")]
    with pytest.raises(ValueError, match="row 2: a chat template may drop a message whose role is 'critic'"):
        Problems(rows, DataOptions())
    assert Problems(rows, DataOptions(question_column="messages")).count == 2


def test_parquet_and_a_data_set_folder(tmp_path, monkeypatch):
    import datasets
    import pyarrow.parquet

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set").mkdir()
    for split, rows in (("train", OBJECTS[:1]), ("test", OBJECTS)):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    assert pairs(Problems(folder / "test.parquet", DataOptions())) == ROWS
    assert pairs(Problems(folder, DataOptions())) == ROWS
    assert pairs(Problems(folder, DataOptions(split="train"))) == ROWS[:1]
    with pytest.raises(ValueError, match="--split: train, test"):
        Problems(folder, DataOptions(split="dev"))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"pip install \".\[eval\]\""):
        read(tmp_path, "a.parquet", "")


def test_the_rows_are_not_kept_in_memory(tmp_path):
    # The file is large beside whatever else the process allocates meanwhile, which is traced too.
    (path := tmp_path / "a.csv").write_text("question,answer\n" + f"{'word ' * 2000},1\n" * 500)
    tracemalloc.start()
    problems = Problems(path, DataOptions())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert problems.count == 500
    assert peak < path.stat().st_size / 4


def test_a_problem_has_its_rows_id_or_else_its_number(tmp_path):
    rows = [{"ID": 70}, {"id": "007"}, {"id": "batch_1", "Custom_ID": "a"}, {"id": None}, {"id": 0}, {}]
    content = "\n".join(json.dumps(row | {"question": "q"}) for row in rows)
    assert [problem.id for problem in read(tmp_path, "a.jsonl", content)] == [70, "007", "a", 4, 0, 6]
