"""What can be told from all the rows together: the grader that suits them, and columns that were overlooked."""

import re
from collections import Counter

from hf_copt.evaluation.graders.text import ANSWER_CUE, is_sentence
from hf_copt.evaluation.graders.tool_calls import calls_tool
from hf_copt.evaluation.problems.cells import column_key
from hf_copt.evaluation.problems.problem import ANSWER_KEYS, SPARE_ANSWER_KEYS, Problem

CONTEXT_KEYS = (
    *("body", "context", "contexts", "passage", "story", "paragraph", "article", "document", "documents", "text"),
    *("background", "premise", "hypothesis", "table", "code", "schema", "system", "systemprompt", "history"),
)
# Prose that is about the answer, and is rightly kept from the model.
WORKING_KEYS = (*ANSWER_KEYS, *SPARE_ANSWER_KEYS, "explanation", "rationale", "reasoning", "response", "completion")
ROLES = ("system", "developer", "user", "assistant", "tool")
NAMED_COLUMNS = 5


class Survey:
    """Counts over the problems that it is shown. `odd_role` is the first unusual role, with its place."""

    def __init__(self) -> None:
        self.odd_role: tuple[str, str] | None = None
        self._rows = 0
        self._kinds: Counter[str] = Counter()
        self._unsent: Counter[str] = Counter()

    def add(self, problem: Problem) -> None:
        self._rows += 1
        odd = ((message["role"], problem.place) for message in problem.messages if message["role"] not in ROLES)
        self.odd_role = self.odd_role or next(odd, None)
        if not calls_tool(problem.answer or ""):
            self._kinds[_kind(problem)] += 1
        self._unsent.update(name for name in problem.unsent if _may_be_context(name, problem.columns[name]))

    @property
    def kind(self) -> str:
        """The grader that suits most rows."""
        total = self._kinds.total()
        if 2 * self._kinds["choice"] > total:
            return "choice"
        return "math" if 2 * self._kinds["math"] >= max(total, 1) else "exact"

    @property
    def is_prose(self) -> bool:
        """Whether free text is expected of a good part of the replies."""
        return 4 * self._kinds["prose"] > self._kinds.total()

    @property
    def overlooked(self) -> list[str]:
        """Columns that may hold part of the problem, and are not in the prompt."""
        likely = (
            name for name, rows in self._unsent.items() if column_key(name) in CONTEXT_KEYS or 2 * rows >= self._rows
        )
        return list(likely)[:NAMED_COLUMNS]


def _kind(problem: Problem) -> str:
    answer = problem.answer
    if problem.choices or re.fullmatch(r"[A-Ja-j][.)]?|\([A-Za-z]\)", answer or ""):
        return "choice"
    if answer is None:  # One number in a question is as likely to be that of an order.
        return "math" if re.search(r"\\[a-z]{2}|\d[^\d]+\d", problem.question) else "prose"
    worked = "####" in answer or "\\" in answer or ANSWER_CUE.search(answer)
    if is_sentence(re.sub(r"\S*[^\w\s.,']\S*|\b\w\b", "", answer)) and not worked:
        return "prose"
    return "math" if re.search(r"[\d\\]", answer) else "exact"


def _may_be_context(name: str, value: object) -> bool:
    texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
    if column_key(name) in CONTEXT_KEYS:
        return bool(value)
    return column_key(name) not in WORKING_KEYS and any(map(is_sentence, texts))
