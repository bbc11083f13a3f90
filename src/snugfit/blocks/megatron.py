"""The adapter for megatron-core's `GPTModel`. No other module imports Megatron."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.blocks.adapter import Adapter, Block, Setting, Values, weightless
from snugfit.blocks.decoder import shard_heads
from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.hub import CONFIG
from snugfit.conversion.megatron.layout import Layout, check_layout
from snugfit.conversion.megatron.model import read_megatron_spec
from snugfit.errors import SnugfitError
from snugfit.families.others import has_towers
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Experts, LatentAttention, Mlp
from snugfit.ops.specs import ACTIVATION_DTYPES
from snugfit.training.distributed.rendezvous import rendezvous


@contextmanager
def context(setting: Setting) -> Iterator[None]:
    try:
        core = import_module("megatron.core")
    except ImportError as error:
        raise SnugfitError(
            f"--adapter megatron needs megatron-core and Triton installed ({error})."
        ) from None
    parallel_state, tensor_parallel = core.parallel_state, core.tensor_parallel
    with ExitStack() as stack:
        stack.enter_context(rendezvous(setting.device))
        parallel_state.initialize_model_parallel()
        stack.callback(parallel_state.destroy_model_parallel)
        if setting.device.type == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        else:  # Megatron asks CUDA for its device and its random numbers, wherever it runs
            tracker = type(tensor_parallel.get_cuda_rng_tracker())
            stack.enter_context(mock.patch.object(torch.cuda, "current_device", lambda: "cpu"))
            stack.enter_context(mock.patch.object(tracker, "fork", lambda *_: nullcontext()))
        yield


def build(folder: Path, setting: Setting) -> Any:
    """A shard is a narrower model on one rank: the same matmuls, and no collectives."""
    gpt = import_module("megatron.core.models.gpt")
    specs = import_module("megatron.core.models.gpt.gpt_layer_specs")
    values, where, tp = read_json(folder / CONFIG), str(folder / CONFIG), setting.tp
    spec = read_megatron_spec(values, where)
    check_layout(spec, Layout(tp=tp))
    if has_towers(values) or isinstance(spec.attentions[0], LatentAttention):
        raise SnugfitError(f"--adapter megatron cannot build {values['model_type']}; leave it out.")
    fused = setting.device.type == "cuda" and find_spec("transformer_engine") is not None
    config = _config(spec, setting, fused)
    with weightless():
        built = gpt.GPTModel(
            config,
            specs.get_gpt_decoder_block_spec(config, fused, normalization=config.normalization),
            Layout(tp=tp).padded_vocabulary(spec) // tp,
            spec.context_length,
            share_embeddings_and_output_weights=spec.tied,
            position_embedding_type="learned_absolute" if spec.learned_positions else "rope",
        )
    return built.to(config.params_dtype)


def _config(spec: ModelSpec, setting: Setting, fused: bool) -> Any:
    tp, dtype, attention = setting.tp, ACTIVATION_DTYPES[setting.precision], spec.attentions[0]
    heads, kv_heads = shard_heads(attention.num_heads, attention.num_kv_heads, tp)
    dense = [each for each in spec.sublayers if isinstance(each, Mlp)]
    sparse = [each for each in spec.sublayers if isinstance(each, Experts)]
    mlp = dense[0] if dense else sparse[0].expert
    routing: dict[str, Any] = {}
    if sparse:
        experts = sparse[0]
        shared_size = experts.matmuls[-1].in_features // tp if experts.matmuls else None
        routing = {
            "num_moe_experts": experts.num_experts,
            "moe_ffn_hidden_size": experts.expert.intermediate_size // tp,
            "moe_shared_expert_intermediate_size": shared_size,
            "moe_layer_freq": [int(experts in layer) for layer in spec.layers],
            "moe_router_topk": experts.top_k,
            "moe_router_pre_softmax": True,
            "moe_grouped_gemm": fused,
        }
    return import_module("megatron.core.transformer").TransformerConfig(
        num_layers=len(spec.layers),
        hidden_size=spec.hidden_size,
        ffn_hidden_size=mlp.intermediate_size // tp,
        num_attention_heads=heads,
        num_query_groups=kv_heads,
        kv_channels=attention.head_dim,
        normalization="LayerNorm" if spec.final_norm.bias else "RMSNorm",
        gated_linear_unit=mlp.gated,
        activation_func=F.silu if mlp.gated else F.gelu,
        # Apart from QKV, Megatron gives a bias to every linear layer or to none.
        add_bias_linear=attention.linears[-1].bias or mlp.linears[-1].bias,
        add_qkv_bias=attention.linears[0].bias,
        qk_layernorm=bool(attention.inner_norms),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu_initialization=True,
        perform_initialization=False,
        **routing,
    )


def blocks(model: Any) -> list[Block]:
    inputs = {"input_ids": "batch.ids", "position_ids": "batch.positions"}
    outputs = ("hidden", "rotation")
    found = [Block("embedding", "embedding", "_preprocess", inputs, outputs, ("embedding",))]
    for index, layer in enumerate(model.decoder.layers):
        path, name = f"decoder.layers.{index}", f"attention.{index}"
        inputs = {
            "hidden_states": f"{found[-1].name}.hidden",
            "attention_mask": "batch.mask",
            "rotary_pos_emb": "embedding.rotation",
        }
        weights = f"{path}.input_layernorm", f"{path}.self_attention"
        method = f"{path}._forward_attention"
        found.append(Block(name, "attention", method, inputs, ("hidden",), weights, index))
        kind: Any = "experts" if hasattr(layer.mlp, "experts") else "mlp"
        inputs, method = {"hidden_states": f"{name}.hidden"}, f"{path}._forward_mlp"
        weights = f"{path}.pre_mlp_layernorm", f"{path}.mlp"
        found.append(Block(f"{kind}.{index}", kind, method, inputs, ("hidden",), weights, index))
    path, inputs = "decoder.final_layernorm", {"hidden": f"{found[-1].name}.hidden"}
    norm = Block("norm", "norm", path, inputs, ("hidden",), (path,), call=_apply)
    tied = model.share_embeddings_and_output_weights
    head = ("embedding.word_embeddings" if tied else "output_layer",)
    inputs = {"hidden": "norm.hidden", "targets": "batch.targets"}
    return [*found, norm, Block("head", "head", "", inputs, ("loss",), head, call=_loss)]


def batch(_model: Any, ids: Tensor, targets: Tensor) -> Values:
    positions = torch.arange(ids.shape[1], device=ids.device)
    mask = (positions[:, None] < positions)[None, None]  # True is hidden
    return {"ids": ids, "positions": positions.expand_as(ids), "mask": mask, "targets": targets}


def _apply(module: Any, hidden: Tensor) -> Tensor:
    return module(hidden)


def _loss(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if tied else None
    logits, _ = model.output_layer(hidden, weight=weight)
    return model.compute_language_model_loss(targets.clamp(min=0), logits)[targets >= 0].mean()


ADAPTER = Adapter(build, blocks, batch, context=context)
