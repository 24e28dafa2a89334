"""What a thought is asked at the ends of its paragraphs, and whether the reply ends it."""

from collections.abc import Sequence

from hf_copt.core.formats.side_passes import SidePass, YesOrNo
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import probability
from hf_copt.core.short_result import Claims

# docs/results.md tells how these were chosen.
EXIT_THRESHOLD, CONFIRM_THRESHOLD = 0.35, 0.8
# Between two questions of one kind lie at least this many times their tokens, which bounds what side passes add.
SPACING = 4
FENCE = "```"


def exit_threshold(option: bool | float) -> float:
    return EXIT_THRESHOLD if option is True else option


def confirm_threshold(option: bool | float | Claims) -> float:
    return option.threshold if isinstance(option, Claims) else CONFIRM_THRESHOLD if option is True else option


class Paragraphs:
    """Follows one thought, whose paragraphs end in the text `after`."""

    def __init__(self, after: str, vocabulary: Vocabulary) -> None:
        self._after, self._vocabulary = after, vocabulary
        self._read = self._fences = 0

    def ended(self, thought: Sequence[int]) -> bool:
        before = thought[-len(self._after.encode()) - 2 : -1]
        return bool(thought) and self._vocabulary.completed([self._after], before, thought[-1]) is not None

    def ended_outside_code(self, thought: Sequence[int]) -> bool:
        if not self.ended(thought):
            return False
        self._fences += self._vocabulary.decode(thought[self._read :]).count(FENCE)
        self._read = len(thought)
        return self._fences % 2 == 0


class Question:
    """One side pass that a thought is put again and again, from the length `first` on.

    Attributes:
        replies: The thought's length and the probability that was read, at each side pass.
    """

    def __init__(self, side_pass: SidePass, threshold: float, first: int = 0) -> None:
        self.side_pass, self._threshold, self._first = side_pass, threshold, first
        self.replies: list[tuple[int, float]] = []

    def is_due(self, length: int) -> bool:
        asked = self.replies[-1][0] if self.replies else 0
        return length >= max(self._first, asked + SPACING * len(self.side_pass.tokens))

    def is_met(self, length: int, logprobs: Sequence[float]) -> bool:
        """Take the reply to the side pass at this `length`, and say whether it reaches the threshold."""
        read = self.side_pass
        yes = probability(-read.no_log_odds(logprobs)) if isinstance(read, YesOrNo) else read.probability(logprobs)
        self.replies.append((length, yes))
        return yes >= self._threshold
