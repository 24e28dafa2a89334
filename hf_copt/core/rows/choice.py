"""The rules for choosing a row's next token, which every back end's sampler obeys."""

from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.quoting import real_marker
from hf_copt.core.rows.draft import DraftPhase
from hf_copt.core.rows.state import RowState
from hf_copt.core.rows.thinking import ThinkingPhase


class Choice:
    """What a row asks of the sampler at one step.

    Attributes:
        forced: The tokens that come next whatever is chosen.
        is_open: Whether the choice matters: the row has not finished, and no token is forced.
        allowed: The only tokens that may be chosen, if there are such.
        constrained: Whether the call has a constraint, and it applies to this token.
        at_first_word: Whether the token would be the first of a draft's or an answer's text.
        returned_length: How many tokens the row would return if it ended now.
        end_only_closes: Whether an end token would only close thinking, so that no minimum length need forbid it.
    """

    def __init__(
        self, state: RowState, markers: Markers | None, draft: DraftPhase | None, thinking: ThinkingPhase | None
    ) -> None:
        drafting = draft if state.phase == "draft" else None
        thinks, text = state.phase == "thinking", drafting.text if drafting else state.answer
        self.forced = list(state.forced)
        self.is_open = state.finish_reason is None and not self.forced
        self.allowed = drafting.allowed if drafting and self.is_open else None
        free = self.is_open and not self.allowed
        self.constrained = state.rules.constrained and free and not (thinks or state.calling_tool)
        self.at_first_word = not thinks and (text.start is None or not text.ids)
        self.returned_length = drafting.returned_length if drafting else len(state.transcript.ids)
        self.end_only_closes = thinks and state.rules.config.ensure_answer
        self._state, self._drafting, self._text = state, drafting, thinking.ids if thinking and thinks else text.ids
        self._markers = markers if free and (draft or thinking) and state.rules.config.ensure_answer else None

    def vetoes(self, token: int) -> bool:
        """Whether the sampler must choose again, because `token` would break the transcript."""
        if self._markers is None:
            return False
        state, fmt = self._state, self._markers.format
        if token in state.end_ids:
            return self.at_first_word and not (self._drafting and self._drafting.can_think())
        # A tool call in a channel of its own may be a preamble, which the final channel then follows.
        if fmt.phrases or (state.calling_tool and fmt.tool_call_closers):
            return False
        thinks = state.phase == "thinking"
        banned = [fmt.open_marker.strip(), *(() if thinks else self._markers.header_tags or [fmt.close_marker.strip()])]
        return real_marker(banned, self._markers, state.rules.vocabulary, self._text, token, thinks) is not None
