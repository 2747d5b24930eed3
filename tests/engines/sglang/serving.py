"""Runs SGLang's own `ModelRunner` in processes of their own, since SGLang's state is global."""

import logging
import os
import pickle
import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

ON_GPU = torch.cuda.is_available()
START_METHOD = "spawn" if ON_GPU else "fork"
DEVICE_OPTIONS = (
    {
        "sampling_backend": "pytorch",
        "mem_fraction_static": 0.95,  # `max_total_tokens` is what limits the cache
        "cuda_graph_bs_decode": [1, 8],
        "cuda_graph_bs_prefill": [16, 64],
    }
    if ON_GPU
    else {"device": "cpu", "dtype": "float32", "disable_cuda_graph": True}
)
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_total_tokens": 1024,
    "max_running_requests": 16,
    **DEVICE_OPTIONS,
}
CACHED, DECODED = 3, 4  # the tokens of each sequence in the first prefill, and in decode steps


@dataclass
class Served:
    result: Any
    log: list[str]
    calls: Counter


def serve(folder, script, env=(), count_calls=True, **options):
    """Start every rank as a server would, and return what `script(runner)` gives on the first."""
    ranks = options.get("tp_size", 1)
    with tempfile.TemporaryDirectory() as scratch:
        env = {
            "HYCORE_PLUGIN": "1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
            **dict(env),
        }
        job = env, OPTIONS | {"model_path": str(folder)} | options, script, count_calls, scratch
        torch.multiprocessing.start_processes(_rank, job, ranks, start_method=START_METHOD)
        return pickle.loads(Path(scratch, "0").read_bytes())


def _rank(rank, env, options, script, count_calls, scratch):
    os.environ.update(env, SGLANG_CPU_OMP_THREADS_BIND="|".join("0" * options.get("tp_size", 1)))
    from sglang.benchmark import model_batch
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, ServerArgs

    log = BufferingHandler(1000)
    logging.getLogger("sglang.hycore").addHandler(log)
    load_plugins()
    args = ServerArgs(**options)
    args.resolve_once()
    with patch.object(model_batch, "get_tokenizer"):
        wrapper, _, _ = model_batch._load_rank_model(args, PortArgs.init_new(args), rank, rank, False)
    with _counter() if count_calls else nullcontext() as calls, torch.no_grad():
        result = script(wrapper.torch_runner)
    served = Served(
        result, [record.getMessage() for record in log.buffer], calls.counts if count_calls else Counter()
    )
    Path(scratch, str(rank)).write_bytes(pickle.dumps(served))
    torch.distributed.destroy_process_group()


def _counter():
    from operator_calls import Calls  # on pytest's path alone, and the timing script runs without it

    return Calls()


def step_logits(sequences, runner):
    """A prefill, a second one after the cached prefix, and decode steps: [sequences, steps, vocabulary]."""
    from sglang.benchmark import model_batch

    requests = model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, [x[:CACHED] for x in sequences])
    steps = [model_batch.extend(requests, runner)[1].clone()]
    prompts = [x[:-DECODED] for x in sequences]
    model_batch.prepare_extend_inputs_for_correctness_test(
        SimpleNamespace(cut_len=CACHED), prompts, requests, runner
    )
    _, logits, batch = model_batch.extend(requests, runner)
    steps.append(logits.clone())
    for tokens in torch.tensor([x[-DECODED:] for x in sequences], device=runner.device).T:
        steps.append(model_batch.decode(tokens, batch, runner)[1].clone())
    return torch.stack(steps, 1).float().cpu()


def at_steps(rows):
    """Of one sequence's rows, those that `step_logits` returns."""
    return torch.cat([rows[CACHED - 1 : CACHED], rows[-DECODED - 1 :]])
