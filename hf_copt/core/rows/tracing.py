"""Put a finished row's phases together as its trace."""

from hf_copt.core.rows.chunks import Chunks
from hf_copt.core.rows.draft import DraftPhase
from hf_copt.core.rows.state import RowState
from hf_copt.core.rows.thinking import ThinkingPhase
from hf_copt.core.trace import CoptTrace, FinishReason


def build_trace(
    state: RowState,
    draft: DraftPhase | None,
    thinking: ThinkingPhase | None,
    chunks: Chunks,
    answer: str,
    reason: FinishReason | None,
) -> CoptTrace:
    verdict = draft.verdict if draft else "no_draft"
    if reason is None or verdict is None:
        raise RuntimeError("A row has a trace only once it has finished.")
    draft_ids, scores = (draft.ids, draft.scores) if draft else ([], {})
    stood = draft is not None and not draft.rejected
    return CoptTrace(
        draft=answer if stood else state.rules.vocabulary.decode(draft_ids).strip(),
        thinking=thinking.text if thinking else "",
        answer=answer,
        accepted=draft is not None and draft.accepted,
        verdict=verdict,
        gate=state.rules.gates[0].name,
        score=draft.score if draft else None,
        scores=scores,
        kappa_a=draft.kappa if draft else None,
        draft_logprob=-scores["logprob"] if "logprob" in scores else None,
        kappa_r=chunks.scores,
        visible=chunks.visibility,
        thinking_end=thinking.end if thinking else None,
        finish_reason=reason,
        raw_ids=state.raw,
        draft_steps=draft.steps if draft else 0,
        draft_tokens=len(state.answer.ids if stood else draft_ids),
        thinking_tokens=len(thinking.ids) if thinking else 0,
        answer_tokens=len(state.answer.ids),
        total_tokens=len(state.raw),
        running_scores=draft.running_scores if draft else [],
        readiness=thinking.exit.replies if thinking and thinking.exit else [],
        result=draft.claim.result if draft and draft.claim else None,
        confirmations=thinking.confirm.replies if thinking and thinking.confirm else [],
        side_tokens=state.side_tokens,
        hedged_tokens=state.hedged_tokens,
        dropped_tokens=state.dropped_tokens,
    )
