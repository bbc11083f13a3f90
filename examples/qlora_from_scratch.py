"""QLoRA from the ground up, in seconds and with no download.

A tiny transformer of plain modules learns to count up, one character at a time. Its blocks are then
rounded to 4 bits and frozen, and a LoRA beside each layer teaches it to count down.
"""

import sys

import torch
from torch import nn

import snugfit

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
UP, DOWN = (" ".join(words * 20) for words in (WORDS, WORDS[::-1]))
ALPHABET = sorted(set(UP))
WIDTH, HEADS, CONTEXT, RANK, ALPHA = 64, 2, 24, 4, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):  # [batch, position, width]
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        attention = (q @ k.mT / q.shape[-1] ** 0.5 + future).softmax(-1)
        self.attention = attention.detach()  # [batch, head, position, position]
        x = x + self.out((attention @ v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm(x)).relu())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(ALPHABET), WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, ids):
        x = self.characters(ids) + self.positions.weight[: ids.shape[1]]
        return self.head(self.blocks(x))


def encode(text):
    return torch.tensor([ALPHABET.index(character) for character in text])


def losses(model, windows):
    return nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:], reduction="none")


def train(model, text, steps, lr):
    windows = encode(text).unfold(0, CONTEXT + 1, 1)
    trainer = snugfit.Trainer(
        model, lambda batch: losses(model, batch), lr=lr, steps=steps, schedule="cosine"
    )
    history = [trainer.step([windows[torch.randint(len(windows), (16,))]]) for _ in range(steps)]
    print(f"loss {history[0].loss:.2f} -> {history[-1].loss:.2f}; it says: {say(model, 'six ')}")


def say(model, text):
    while text.count(" ") < 5 and len(text) < 40:
        text += ALPHABET[model(encode(text[-CONTEXT:])[None])[0, -1].argmax()]
    return text.strip()


def weights(model):
    """The matrix that each layer of the first block amounts to, however it is stored."""
    layers = model.blocks[0].named_children()
    return {name: layer.weight.detach().clone() for name, layer in layers if name != "norm"}


def size(module):
    return sum(parameter.nbytes for parameter in module.parameters())


sys.stdout.reconfigure(encoding="utf-8")
torch.manual_seed(0)
model = Transformer()

print("1. Train every weight to count up")
train(model, UP, steps=200, lr=3e-3)
original, original_size = weights(model), size(model.blocks)

print("\n2. Round the blocks to NF4: two weights to a byte, and a scale for every 64")
snugfit.quantize_module(model.blocks, type="nf4")
rounded = weights(model)
for name, weight in original.items():
    error = (rounded[name] - weight).norm() / weight.norm()
    print(f"{name:5} W {list(weight.shape)!s:10} quantization error {error:.1%}")
print(f"{original_size:,} -> {size(model.blocks):,} bytes; it says: {say(model, 'six ')}")

print("\n3. Freeze it all, and add a LoRA to each packed layer: y = Wx + (alpha / rank) BAx")
snugfit.add_lora(model, rank=RANK, alpha=ALPHA)
base = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
layers = {name: model.blocks[0].get_submodule(name).linear for name in original}
losses(model, encode(DOWN[: CONTEXT + 1])[None]).mean().backward()
for name, layer in layers.items():
    a, b = layer.lora_A, layer.lora_B
    shapes = f"A {list(a.shape)!s:9} B {list(b.shape)!s:9}"
    print(f"{name:5} {shapes} gradient norms: A {a.grad.norm():.2f}, B {b.grad.norm():.2f}")
print("B starts at zero, so the model starts unchanged, and A's first gradient is zero.")
model.zero_grad()

print("\n4. Train the LoRAs alone to count down")
train(model, DOWN, steps=200, lr=1e-2)
for name, weight in weights(model).items():
    change = weight - rounded[name]
    share, rank = change.norm() / rounded[name].norm(), torch.linalg.matrix_rank(change, rtol=1e-4)
    print(f"{name:5} ΔW is {share:.0%} of W, and has rank {rank}")
frozen = all(torch.equal(model.get_parameter(name), before) for name, before in base.items())
print(f"The base stayed frozen, bit for bit: {frozen}")

print("\n5. Where each character (a row) looks (the columns), in the last block's first head")
text = "ten nine eight"
model(encode(text)[None])
print("   " + " ".join(text))
for character, row in zip(text, model.blocks[-1].attention[0, 0], strict=True):
    print(f"{character} |" + "".join(" ░▒▓█"[round(4 * share**0.5)] * 2 for share in row.tolist()))
