"""A random model on a byte tokenizer, made to say what a test wants in each phase."""

from functools import cache
from types import SimpleNamespace

import torch
from tiny_models import build
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import hf_copt

INF = float("inf")
CHATML = "<|im_start|>user\nQUESTION<|im_end|>\n<|im_start|>assistant\n"
EOS = "<|im_end|>"
TOKENS = ("<think>", "</think>", "<tool_call>", "\n\n")
HARMONY = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>", "final", "analysis", "commentary")
HARMONY_PROMPT = "<|start|>user<|message|>QUESTION<|end|><|start|>assistant"


def byte_tokenizer(tokens=TOKENS, template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<|im_start|>", EOS])
    core.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=EOS, pad_token="<pad>", padding_side="left", chat_template=template
    )


@cache
def model():
    return build("llama", vocab_size=280, num_hidden_layers=1, pad_token_id=256, eos_token_id=258)


class Script:
    """A processor and an event callback. It favours each phase's text, then the end token, then a full stop."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.events = tokenizer, []
        self.scripts = [{phase: tokenizer.encode(text) for phase, text in script.items()} for script in scripts]
        self.phases = ["draft" if "draft" in script else "answer" for script in scripts]

    def on_event(self, event):
        self.events.append(event)
        if isinstance(event, hf_copt.VerdictEvent):
            self.phases[event.row] = "thinking"
        elif isinstance(event, hf_copt.TokenEvent) and event.phase == "answer":
            self.phases[event.row] = "answer"

    def __call__(self, ids, scores):
        banned, scores = scores.isneginf(), torch.full_like(scores, -100.0)
        scores[:, self.tokenizer.encode(".")] = 10
        scores[:, self.tokenizer.eos_token_id] = 20
        for row, script in enumerate(self.scripts):
            if self.phases[row] == "thinking" and not script.get("thinking"):
                self.phases[row] = "answer"
            if queue := script.get(self.phases[row]):
                scores[row, queue.pop(0)] = 30
        return scores.masked_fill(banned, -INF)


def say(*scripts, prompt=CHATML, tokenizer=None, reject=True, listener=None, **options):
    """Generate a row for each script of `draft`, `thinking` and `answer`."""
    tokenizer = tokenizer or byte_tokenizer()
    script = Script(tokenizer, scripts)
    inputs = tokenizer([prompt] * len(scripts), return_tensors="pt", return_token_type_ids=False)
    settings = {"tau_a": -INF if reject else INF, "max_new_tokens": 200, "return_dict_in_generate": True}
    settings |= {"logits_processor": [script], "on_event": script.on_event, "tokenizer": tokenizer}
    if listener:
        settings["on_event"] = lambda event: (script.on_event(event), listener(event))
    output = model().generate(**inputs, custom_generate="copt", **settings | options)
    new = output.sequences[:, inputs["input_ids"].shape[1] :]
    replies = [tokenizer.decode(row).replace("<pad>", "") for row in new]
    return SimpleNamespace(
        reply=replies[0],
        replies=replies,
        trace=output.traces[0],
        traces=output.traces,
        new=new,
        events=script.events,
        output=output,
    )


class Recorder:
    """A streamer that keeps what it gets."""

    def __init__(self):
        self.puts, self.ends = [], 0

    def put(self, tokens):
        self.puts.append(tokens.reshape(len(tokens), -1))

    def end(self):
        self.ends += 1

    def tokens(self):
        return torch.cat(self.puts, 1)
