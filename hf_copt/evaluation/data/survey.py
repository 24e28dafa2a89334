"""What can be told from all the rows together: the grader that suits them, and what the run does not use."""

import re
from collections import Counter

from hf_copt.evaluation.data.cells import blank, column_key, field_key
from hf_copt.evaluation.data.context import may_be_context
from hf_copt.evaluation.data.problem import ANSWER_KEYS, SPARE_ANSWER_KEYS, SYSTEM_KEYS, DataOptions, Problem
from hf_copt.evaluation.graders.text import ANSWER_CUE, is_sentence
from hf_copt.evaluation.graders.tool_calls import calls_tool

_ANSWER_LIKE = re.compile("answer|^correct|groundtruth|^targets$")
# The fields of a request that change its reply.
SETTING_KEYS = re.compile(
    "temperature|top[pk]|minp|seed|stop(sequences)?|max(completion|output|new)?tokens|.+penalty|logitbias|responseformat"
    "|toolchoice|functioncall|paralleltoolcalls|reasoningeffort|verbosity|outputconfig|chattemplatekwargs|extrabody"
    "|(model|invocation|sampling)param(eter)?s|generationconfig"
)
OBJECT_SETTING_KEYS = ("text", "reasoning", "thinking")
_CLASSES = ("-1", "0", "1", "2")
MAX_NAMED = 8


class Survey:
    """Counts over the problems that it is shown."""

    def __init__(self) -> None:
        self._asked_in = ""
        self._answer_like: str | None = None
        self._labels_are_classes = True
        self._kinds: Counter[str] = Counter()
        self._unsent: Counter[str] = Counter()
        self._settings: Counter[str] = Counter()
        self._left_out: dict[str, str] = {}  # with the first place of each

    def add(self, problem: Problem) -> None:
        self._asked_in, prompt = problem.asked_in, "\n".join(message["content"] for message in problem.messages)
        label = next((cell for name, cell in problem.row.items() if column_key(name) == "label"), None)
        self._labels_are_classes &= not problem.choices and isinstance(label, str | int) and str(label) in _CLASSES
        if not calls_tool(problem.answer or ""):
            self._kinds[_kind(problem)] += 1
        for name in problem.unsent:
            key, value = field_key(name), problem.columns[name]
            if SETTING_KEYS.fullmatch(key) or (key in OBJECT_SETTING_KEYS and isinstance(value, dict)):
                self._settings[name] += not blank(value)
            elif key in SYSTEM_KEYS:
                self._unsent[name] += bool(value)
            elif key not in ANSWER_KEYS + SPARE_ANSWER_KEYS:
                self._unsent[name] += may_be_context(name, value, prompt)
            if problem.answer is None and _ANSWER_LIKE.search(key) and key not in ANSWER_KEYS and not blank(value):
                self._answer_like = self._answer_like or name
        for part in problem.left_out:
            if len(self._left_out) < MAX_NAMED:
                self._left_out.setdefault(part, problem.place)

    @property
    def kind(self) -> str:
        """The grader that suits most rows: `choice`, `math` or `exact`."""
        total = self._kinds.total()
        if 2 * self._kinds["choice"] > total:
            return "choice"
        return "math" if 2 * self._kinds["math"] >= max(total, 1) else "exact"

    def refuse_doubtful_answers(self) -> None:
        """For data that is to be graded, and whose column of answers the user did not name."""
        if self._answer_like:
            raise ValueError(
                f"No column is sure to hold the answers, but {self._answer_like!r} may. Name their column with "
                "--answer-column, or pass --ignore-answers."
            )
        if self._labels_are_classes:
            raise ValueError(
                "The column 'label' seems to number classes, or to rate another column. Name the column of answers "
                "with --answer-column, and say what any such numbers mean with --instruction. Or pass --ignore-answers."
            )

    def reading_cautions(self, options: DataOptions) -> list[str]:
        """A sentence for each kind of thing that the rows hold and the run does not use."""
        found = []
        unsent = list(+self._unsent)
        if names := ", ".join(map(repr, unsent[:MAX_NAMED])):
            joined = f"{{{unsent[0]}}} {{{self._asked_in}}}"
            remedy = f'. If that is part of the problem, join the columns, as in --template "{joined}"'
            found.append(f"The model does not see {names}{', which --template omits' if options.template else remedy}.")
        if settings := ", ".join(map(repr, +self._settings)):
            found.append(
                f"The rows' own {settings} are not applied. Every row gets the run's settings, such as --temperature."
            )
        if parts := "; ".join(f"{part} ({place})" for part, place in self._left_out.items()):
            found.append(f"The run leaves out {parts}.")
        return found


def _kind(problem: Problem) -> str:
    answer = problem.answer
    if problem.choices or re.fullmatch(r"[A-Ja-j][.)]?|\([A-Za-z]\)", answer or ""):
        return "choice"
    if answer is None:  # One number in a question is as likely to be that of an order.
        return "math" if re.search(r"\\[a-z]{2}|\d[^\d]+\d", problem.question) else "exact"
    if re.match(r"""[\[({]*b?['"]|\[\]|\{\}""", answer):  # a Python literal
        return "exact"
    worked = "####" in answer or "\\" in answer or ANSWER_CUE.search(answer)
    if is_sentence(re.sub(r"\S*[^\w\s.,']\S*|\b\w\b", "", answer)) and not worked:
        return "exact"
    return "math" if re.search(r"[\d\\]", answer) else "exact"
