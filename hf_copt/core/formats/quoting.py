"""Tell a marker that the model only quotes from one that it means.

Only the text before the marker can tell, since a row must act on the marker's last token before another is chosen.
"""

import re
from collections.abc import Sequence

from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.vocabulary import Vocabulary

_FENCE = re.compile(r"(?<!`)`{3,}[\w+#-]*[ \t]*$")
_BACKTICKS = re.compile(r"(?<!`)``?(?!`)")
_OPENING_QUOTE = re.compile(r"""(?:[\u2018\u201c\u201e\u00ab\u300c\uff08(]|(?:^|[\s(\[{=,:])[rbf]?['*_]{1,3})$""")
# After a word or a comma, and a space. Chinese and Japanese have no spaces.
_MID_SENTENCE = re.compile(r"(?:(?:[^\W\d]|,) |[\u3001\u3040-\u9fff\uff0c])$")
_PLACEHOLDER = r"(?: ?(?:\.\.\.|…|/) ?|\w[\w ]{0,40})?$"


def real_marker(
    candidates: Sequence[str], markers: Markers, vocabulary: Vocabulary, ids: Sequence[int], token: int, thinks: bool
) -> str | None:
    """The one of `candidates` that `token` completes after `ids`, unless it is quoted.

    Args:
        ids: The text so far of a thought if the row `thinks`, and otherwise of a draft or an answer.
    """
    marker = vocabulary.completed(candidates, ids, token)
    if marker is None:
        return None
    before = vocabulary.decode([*ids, token]).rpartition(marker)[0]
    return None if _is_quoted(marker, before, markers, thinks) else marker


def is_quoting(text: str) -> bool:
    """Whether `text` ends inside code or quotation marks."""
    return _in_code(text) or _in_quotes(text.rpartition("\n")[2])


def _is_quoted(marker: str, before: str, markers: Markers, thinks: bool) -> bool:
    fmt, line = markers.format, before.rpartition("\n")[2]
    if marker in fmt.tool_call_closers or (marker == fmt.close_marker and (fmt.phrases or markers.header_tags)):
        return False
    if is_quoting(before):
        return True
    if markers.header_tags:
        return False
    if _MID_SENTENCE.search(line):
        return True
    opener, closer = fmt.open_marker.strip(), fmt.close_marker.strip()
    if thinks:
        # A thought that has mentioned the open marker still ends in a real close, so only a short pair is a quote.
        return marker == fmt.close_marker and re.search(re.escape(opener) + _PLACEHOLDER, line) is not None
    introduced = before.rstrip().endswith((":", "\uff1a")) or line.strip() in ("-", "*", "|")
    return introduced or (marker == closer and before.count(opener) > before.count(closer))


def _in_code(before: str) -> bool:
    """Whether a fenced block or a span between backticks is open."""
    lines = before.split("\n")
    fences = sum(line.count("```") % 2 == 1 and _FENCE.search(line) is not None for line in lines)
    return fences % 2 == 1 or len(_BACKTICKS.findall(lines[-1])) % 2 == 1


def _in_quotes(line: str) -> bool:
    unescaped = line.replace('\\"', "")
    # After a digit, the sign stands for inches or seconds.
    in_string = unescaped.count('"') % 2 == 1 and not unescaped.rpartition('"')[0][-1:].isdigit()
    return in_string or _OPENING_QUOTE.search(line) is not None
