"""Small chat templates and tokenizers with the habits of the published ones."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing


def each(body, opening):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + opening + "{% endif %}"


ALTERNATE = (
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
)
CHATML = each("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "<|im_start|>assistant\n")
TOOLS = "{% for t in tools or [] %}<|im_start|>tools\n{{ t | tojson }}<|im_end|>\n{% endfor %}" + (
    CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}",
    )
)
# As R1's: the prompt opens the reasoning, and a finished turn shows none.
DROPS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THINKING = DROPS_THINKING.replace("assistant\n", "assistant\n<think>\n")


def make_tokenizer(kind):
    """Small, but with each family's habits, and with merges that can cross a boundary."""
    if "bytes" in kind:
        letters, space, newline = sorted(pre.ByteLevel.alphabet()), "Ġ", "Ċ"
    else:
        letters, space, newline = [*(f"<0x{b:02X}>" for b in range(256)), *"▁\nacdrI"], "▁", "\n"
    merges = [(newline, newline), (space, space), (space, "c"), (space, "I"), ("a", "r")]
    vocabulary = {token: i for i, token in enumerate([*letters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback="bytes" not in kind))
    if "bytes" in kind:
        words = pre.Split(Regex(r" ?\p{L}+|\s*\n+|\s+|[^\s\p{L}]+"), "isolated")
        tokenizer.pre_tokenizer = pre.Sequence([words, pre.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
    else:
        if "prepend" in kind:
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
        else:
            tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    controls = "<s> </s> <|im_start|> <|im_end|> <|head|> <|/head|> <|eot|> <turn> </turn>"
    controls += " <|GOOD|> <|BAD|> <loc> </loc>"
    tokenizer.add_special_tokens(controls.split())
    swallowing = ["<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(t, rstrip=True, normalized=False) for t in swallowing])
    tokenizer.add_tokens(["<think>", "</think>"])
    if "without BOS" not in kind:
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[bos])
    return tokenizer


def trained_text(tokenizer, examples):
    return [text for example in examples for text, trained in tokenizer.spans(example) if trained]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calling(*items, text=""):
    calls = [
        {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
        for item in items
    ]
    return assistant(text, tool_calls=calls)


STOCK = {
    "name": "stock",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}},
}
