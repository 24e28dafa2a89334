"""The checks of options whose values are of a kind of their own. Each is a `Values.check`."""

from dataclasses import asdict, is_dataclass
from typing import Any

from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.turns import EARLY_EXIT_TEXT
from hf_copt.core.gates import FUNCTION, GATES
from hf_copt.core.option import has_text
from hf_copt.core.share import is_share
from hf_copt.core.short_result import Claims
from hf_copt.core.validation import as_options, one_of, threshold


def threshold_or_share(name: str, value: Any) -> Any:
    return value if is_share(value) else threshold(name, value)


def probability_or_claims(name: str, value: Any) -> Any:
    if isinstance(value, Claims):
        return value
    if not 0 <= (number := threshold(name, value)) <= 1:
        raise ValueError(f"`{name}` is {value!r}. Give True, False, or a probability between 0 and 1.")
    return number


def gate_or_function(name: str, value: Any) -> Any:
    if value == FUNCTION:
        raise ValueError("This threshold is for a gate that is a function. Pass that function too, as `gate=`.")
    if not callable(value):
        one_of(name, value, GATES)
    return value


def gate_names(name: str, value: Any) -> list[str]:
    gates = list(value) if isinstance(value, list | tuple) else [str(value)]
    for gate in gates:
        one_of(name, gate, GATES)
    return gates


def two_words(name: str, value: Any) -> list[str]:
    if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(has_text, value))):
        raise ValueError(f"`{name}` is {value!r}. Give two words, such as ('Yes', 'No').")
    return list(value)


def exit_words(name: str, value: Any) -> dict[str, str]:
    words = as_options(name, value, EARLY_EXIT_TEXT)
    for key, text in words.items():
        if not isinstance(text, str) or not (text or key == "wrap_up"):
            raise ValueError(f"`{name}` has {key}={text!r}. Give some text, or leave that key out.")
    return words


def format_or_name(name: str, value: Any) -> Any:
    # Not by class: a self-contained recipe has its own copy of it.
    given = asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
    if isinstance(given, dict):
        return ThinkingFormat.from_dict(given)
    one_of(name, value, FORMATS)
    return value


def model_and_sampling(name: str, value: Any) -> dict[str, Any]:
    kinds = {"model": str, "sampling": dict, "max_new_tokens": int, "budget_ran_out": bool}
    if not (isinstance(value, dict) and all(isinstance(part, kinds.get(key, ())) for key, part in value.items())):
        raise ValueError(f"`{name}` is {value!r}. Leave it out: a calibration file sets it.")
    return value
