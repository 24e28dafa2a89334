"""Where in a chat's prompt other prompts are likely to part from it."""

from collections.abc import Sequence

from hf_copt.core.formats.vocabulary import Vocabulary

# No template puts more than this after the last message.
MAX_HEADER_TOKENS = 64


def turn_edges(vocabulary: Vocabulary, prompt: Sequence[int]) -> tuple[int, int]:
    """How many tokens reach to the end of the first message, and how many the chat's next prompt will start with.

    Templates rewrite what follows the last turn's header, such as an open marker, once that turn is over. For a prompt
    that is no chat, the counts are 0 and its length.
    """
    lead = vocabulary.reply_lead
    added = set(vocabulary.added.values()) if lead else set()
    # Ordinary text before the first added token may merge with the message.
    lead = lead[next((index for index, token in enumerate(lead) if token in added), len(lead)) :]
    if not lead or lead[0] not in prompt[-MAX_HEADER_TOKENS:]:
        return 0, len(prompt)
    start = stop = len(prompt) - 1 - prompt[::-1].index(lead[0])
    while stop < min(len(prompt), start + len(lead)) and prompt[stop] == lead[stop - start]:
        stop += 1
    first = prompt.index(lead[0])
    return first + 1 if first < start else 0, stop
