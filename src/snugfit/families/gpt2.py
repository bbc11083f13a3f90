"""GPT-2: LayerNorm, learned positions, a bias on everything, and an MLP without a gate."""

from dataclasses import replace

from snugfit.families.family import Family
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import (
    Attention,
    NormSpec,
    Sublayer,
)


class Gpt2(Family, model_type="gpt2"):
    defaults = {
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 12,
        "n_positions": 1024,
        "vocab_size": 50257,
        "tie_word_embeddings": True,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
    }
    aliases = {
        "hidden_size": ("n_embd",),
        "num_attention_heads": ("n_head",),
        "num_hidden_layers": ("n_layer",),
        "max_position_embeddings": ("n_positions",),
        "rms_norm_eps": ("layer_norm_epsilon",),
    }
    qkv_names, output_name = ("attn.c_attn",), "attn.c_proj"
    gated, activation_key = False, "activation_function"
    native, megatron = False, True

    def spec(self) -> ModelSpec:
        if self.hidden_size % self.num_heads:
            raise self.config.refusal("n_head", f"it should divide n_embd, {self.hidden_size}")
        plain, norm = super().spec(), self.norm("transformer.ln_f")
        return replace(plain, final_norm=norm, learned_positions=plain.context_length or 0)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), pre_norm=self.norm("ln_1"), rope=None)

    def attention_biases(self) -> tuple[bool, bool]:
        return True, True

    def feed_forward(self, layer: int) -> Sublayer:
        size = self.size("n_inner", 4 * self.hidden_size)
        return self.mlp(["mlp.c_fc", "mlp.c_proj"], size, bias=True, norm=self.norm("ln_2"))

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        return super().norm(name, size)._replace(bias=True)
