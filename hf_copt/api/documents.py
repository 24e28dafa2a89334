"""Build the inputs of a question about a long document."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.common.tokenising import SLICE_CHARACTERS, tokenise
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.engine.prefill.document import find_span


def document_inputs(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
    document: str | Sequence[str],
    device: Any = None,
    **template_options: Any,
) -> dict[str, Any]:
    """The `input_ids`, `attention_mask` and `document_span` of a chat that holds `document` before its question.

    For a batch, pass a list of chats, and one document or one for each. `template_options` go to
    `apply_chat_template`.
    """
    chats = [messages] if messages and isinstance(messages[0], Mapping) else list(messages)
    documents = [document] * len(chats) if isinstance(document, str) else list(document)
    if not chats or len(documents) != len(chats):
        raise ValueError(f"There are {len(chats)} chats and {len(documents)} documents. Give each chat its document.")
    options = {"add_generation_prompt": True, "padding": len(chats) > 1, **template_options}
    vocabulary = Vocabulary(tokenizer)
    if vocabulary.template and max(map(len, documents)) > SLICE_CHARACTERS:
        texts = tokenizer.apply_chat_template(chats, tokenize=False, **options)
        prompts = {"input_ids": [tokenise(vocabulary.tokenizer, text) for text in texts]}
        inputs = vocabulary.tokenizer.pad(prompts, return_attention_mask=True, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(chats, return_dict=True, return_tensors="pt", **options)
    rows = zip(inputs["input_ids"].tolist(), documents, strict=True)
    spans = [find_span(vocabulary, ids, [text]) for ids, text in rows]
    tensors = {name: inputs[name].to(device) for name in ("input_ids", "attention_mask")}
    return {**tensors, "document_span": spans if len(chats) > 1 else spans[0]}
