"""GPT-2: LayerNorm, learned positions, a bias on everything, and an MLP without a gate."""

from dataclasses import replace
from typing import Any

from snugfit.families.family import Family
from snugfit.families.megatron import DECODER_LAYER, MegatronForm, Names, modules, repeated
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Attention, NormSpec, Shapes, Sublayer

_LAYER = "transformer.h.{layer}."


class Gpt2Form(MegatronForm):
    embedding, transposed = "transformer.wte.weight", True
    spellings = {"no_prefix": {x: f"transformer.{x}" for x in ("wte.*", "wpe.*", "ln_f.*", "h.*")}}
    derived = (f"{_LAYER}attn.bias", f"{_LAYER}attn.masked_bias")  # the causal mask
    assumed = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }

    def shapes(self) -> Shapes:
        spec = self.spec
        table = spec.vocab_size, spec.hidden_size
        positions = spec.learned_positions, spec.hidden_size
        layer = {name: shape[::-1] for x in spec.layers[0] for name, shape in x.tensors().items()}
        shapes: Shapes = {self.embedding: table, "transformer.wpe.weight": positions}
        shapes |= repeated("transformer.h.", len(spec.layers), layer) | spec.final_norm.tensors()
        return shapes | ({} if spec.tied else {"lm_head.weight": table})

    def names(self) -> Names:
        layer = {
            "self_attention.linear_qkv": ["attn.c_attn"],
            "self_attention.linear_proj": ["attn.c_proj"],
            "mlp.linear_fc1": ["mlp.c_fc"],
            "mlp.linear_fc2": ["mlp.c_proj"],
            "input_layernorm": ["ln_1"],
            "pre_mlp_layernorm": ["ln_2"],
        }
        ends = {
            "embedding.word_embeddings": ["transformer.wte"],
            "embedding.position_embeddings": ["transformer.wpe"],
            "decoder.final_layernorm": ["transformer.ln_f"],
            "output_layer": ["lm_head"],
        }
        return modules(_LAYER, DECODER_LAYER, layer) | modules("", "", ends)

    def arguments(self) -> dict[str, Any]:
        return {
            "position_embedding_type": "learned_absolute",
            "norm_epsilon": self.spec.final_norm.eps,
            "hidden_dropout": self.config.get("resid_pdrop", 0.1),
            "attention_dropout": self.config.get("attn_pdrop", 0.1),
            # The fused GELU is the tanh approximation, and the plain one is exact.
            "no_bias_gelu_fusion": self.config.get("activation_function") == "gelu",
        }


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
    native, megatron, megatron_form = False, True, Gpt2Form

    def spec(self) -> ModelSpec:
        if self.hidden_size % self.num_heads:
            raise self.config.refusal("n_head", f"it should divide n_embd, {self.hidden_size}")
        plain, norm = super().spec(), self.norm("transformer.ln_f")
        return replace(plain, final_norm=norm, learned_positions=plain.context_length or 0)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), pre_norm=self.norm("ln_1"), rope=None)

    def num_kv_heads(self) -> int:
        return self.num_heads

    def attention_biases(self) -> tuple[bool, bool]:
        return True, True

    def feed_forward(self, layer: int) -> Sublayer:
        size = self.size("n_inner", 4 * self.hidden_size)
        return self.mlp(["mlp.c_fc", "mlp.c_proj"], size, bias=True, norm=self.norm("ln_2"))

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        return super().norm(name, size)._replace(bias=True)
