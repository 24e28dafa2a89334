"""A bar of prompts that moves with every token, since one batch of a real model can take an hour."""

from tqdm.auto import tqdm

from hf_copt.common.defaults import DEFAULT_MAX_NEW_TOKENS
from hf_copt.core.events import Phase
from hf_copt.evaluation.runs.plan import RunPlan

BAR_FORMAT = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
MOST_OF_A_BATCH = 0.95


class Progress:
    """Within a batch it takes a prompt to need as many tokens as the earlier ones did, and at first one budget."""

    def __init__(self, plan: RunPlan, total: int, done: int) -> None:
        rank, alone = plan.workers.rank, plan.workers.count == 1
        self.bar = tqdm(
            desc="Prompts" if alone else f"Prompts of process {rank}",
            total=total,
            initial=done,
            position=rank,
            bar_format=BAR_FORMAT,
            mininterval=1,
            miniters=0,
            smoothing=0,
            disable=not plan.progress,
        )
        self._per_prompt: float = plan.settings.generation.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
        self._resumed = self._done = done
        self._prompts = self._tokens = self._earlier_tokens = 0

    def start_batch(self, prompts: int) -> None:
        self._prompts, self._earlier_tokens = prompts, self._tokens

    def count_token(self, phase: Phase) -> None:
        self._tokens += 1
        reached = min((self._tokens - self._earlier_tokens) / self._per_prompt, MOST_OF_A_BATCH * self._prompts)
        self.bar.set_postfix_str(f"{phase}, {self._tokens:,} tokens", refresh=False)
        self.bar.update(self._done + reached - self.bar.n)

    def end_batch(self) -> None:
        self._done += self._prompts
        self._per_prompt = self._tokens / (self._done - self._resumed)
        self.bar.n = self._done
        self.bar.refresh()
