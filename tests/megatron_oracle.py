"""Real megatron-core on a CPU: `python megatron_oracle.py JOBS.json`, or `run_megatron`.

A job gives the arguments that `convert` printed. Megatron's own parser, model builder and
checkpoint code take it from there, in one process for each rank. Only device plumbing and two gaps
in its local latent attention are patched.
"""

import contextlib
import json
import math
import os
import queue
import subprocess
import sys
import traceback
import typing
from datetime import timedelta
from pathlib import Path
from unittest import mock

# Apart from the other packages, since its wheels are for Python 3.12, though they run on 3.11.
MEGATRON = Path(sys.prefix) / "megatron"
_TRAINING = """--micro-batch-size 1 --seq-length 8 --use-cpu-initialization --no-load-optim
--no-load-rng --no-save-optim --no-save-rng --no-gradient-accumulation-fusion
--no-masked-softmax-fusion --no-ckpt-fully-parallel-save --dist-ckpt-strictness raise_unexpected"""


def run_megatron(jobs, folder):
    """A job has `args`, `ids` and an `output` folder, which gets logits.pt or error.txt.

    With `save`, it also gets Megatron's own checkpoint in each of those formats. Without `ids`,
    the arguments are only parsed and validated.
    """
    path = Path(folder) / "jobs.json"
    path.write_text(json.dumps(jobs, default=str))
    done = subprocess.run([sys.executable, __file__, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def _import_megatron():
    import importlib.util

    import torch
    import torch._dynamo  # must find Triton absent before the stand-in arrives
    import torch.distributed.checkpoint

    sys.path.insert(0, str(MEGATRON))
    vars(typing).setdefault("override", lambda method: method)  # new in Python 3.12
    triton = mock.MagicMock(__version__="3.3.0")
    names = [] if importlib.util.find_spec("triton") else ["triton", "triton.language"]
    sys.modules.update(zip(names, (triton, triton.language), strict=False))
    import megatron.training.models.gpt  # noqa: F401
    from megatron.core import tensor_parallel
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    for name in names:
        del sys.modules[name]
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.get_rng_state = torch.get_rng_state
    torch.Tensor.cuda = lambda self, *_, **__: self
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    torch.cuda.get_device_properties = lambda *_: mock.Mock(major=9)
    filesystem_async.get_write_results_queue = queue.Queue  # or each rank starts another Python
    _complete_latent_attention()


def _complete_latent_attention():
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention

    plain = DotProductAttention.__init__

    def with_head_sizes(self, *arguments, k_channels=None, v_channels=None, **keywords):
        plain(self, *arguments, **keywords)  # it takes both sizes from its inputs

    DotProductAttention.__init__ = with_head_sizes
    # As in 0.16: a model without compressed queries has no query norm.
    MLASelfAttention._resolve_qk_norm_config = lambda self, submodules: vars(submodules)


def _on_cpu():
    import torch

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            keywords = dict(keywords or {})
            if str(keywords.get("device")).startswith("cuda"):
                keywords["device"] = "cpu"
            return function(*arguments, **keywords)

    return OnCpu()


def _parsed(job):
    from megatron.training import arguments

    with mock.patch("sys.argv", ["pretrain_gpt.py", *job["args"], *_TRAINING.split()]):
        args = arguments.parse_args()
    tp = args.tensor_model_parallel_size
    experts = (args.expert_tensor_parallel_size or tp) * args.expert_model_parallel_size
    args.world_size = math.lcm(tp, experts) * args.pipeline_model_parallel_size
    return arguments.validate_args(args)


def _build(args):
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.argument_utils import gpt_config_from_args
    from megatron.training.models.gpt import GPTModelBuilder

    pp, vpp = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        pp,
        vpp,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    config = gpt_config_from_args(args)
    config.parallel_output = False
    groups, chunks = ProcessGroupCollection.use_mpu_process_groups(), []
    for turn in range(vpp or 1):
        place = turn * pp + parallel_state.get_pipeline_model_parallel_rank()
        ends = place == 0, place == pp * (vpp or 1) - 1
        chunks.append(GPTModelBuilder(config).build_model(groups, *ends, vpp and turn).eval())
    return [chunk.bfloat16() if args.bf16 else chunk for chunk in chunks]  # as Float16Module does


def _forward(chunks, ids, args):
    """Megatron's schedules allocate on CUDA, so the stages are joined here."""
    import torch
    from megatron.core import parallel_state

    length = ids.shape[1]
    # Given no mask, Megatron makes its own, which is how a sliding window comes in.
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(length, len(ids), args.hidden_size, dtype=args.params_dtype)
            torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        output = chunk(ids, torch.arange(length).expand_as(ids), None)
        if not chunk.post_process:
            after = parallel_state.get_pipeline_model_parallel_next_rank()
            torch.distributed.send(output.contiguous(), after)
    return output


def _rank(rank, args, job):
    import torch
    from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
    from megatron.training import checkpointing, global_vars

    output, args.rank = Path(job["output"]), rank
    store = torch.distributed.FileStore(str(output / "store"), args.world_size)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=args.world_size, timeout=timedelta(minutes=5)
    )
    global_vars.set_args(args)
    size = args.data_parallel_size
    init_num_microbatches_calculator(
        rank=rank, global_batch_size=size, micro_batch_size=1, data_parallel_size=size
    )
    with _on_cpu(), torch.no_grad():
        chunks = _build(args)
        for chunk in chunks:  # the trainer would retry without `strict`, and say nothing
            chunk.load_state_dict = lambda state, strict, load=chunk.load_state_dict: load(
                state, strict=job.get("strict", True)
            )
        checkpointing.load_checkpoint(chunks, None, None)
        logits = _forward(chunks, torch.tensor(job["ids"]), args)
        if rank == args.world_size - 1:
            torch.save(logits, output / "logits.pt")
        for kind in job.get("save", ()):
            args.save, args.ckpt_format = str(output / kind), kind
            args.use_dist_ckpt = kind == "torch_dist"
            checkpointing.save_checkpoint(7, chunks, None, None, 0)
    torch.distributed.destroy_process_group()


def main(path):
    os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    _import_megatron()
    import gc

    import torch

    gc.freeze()  # or every rank's collector would copy all of these pages
    for job in json.loads(Path(path).read_text()):
        Path(job["output"]).mkdir(parents=True)
        try:
            args = _parsed(job)
            if "ids" in job:
                torch.multiprocessing.start_processes(
                    _rank, (args, job), args.world_size, start_method="fork"
                )
        except (Exception, SystemExit):
            (Path(job["output"]) / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(sys.argv[1])
