"""The `hycore` command."""

import os
import platform
import sys
import time
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import hycore
from hycore.bench.command import bench
from hycore.demo import MAX_LOGIT_ERROR, MIN_MATCHING, run
from hycore.generation.decoding import MAX_DRAFTS
from hycore.generation.text import Prompt
from hycore.models.config import DTYPES
from hycore.models.draft import Variant
from hycore.models.placement import choose_device
from hycore.ops.library import native, runs_kernels
from hycore.parallel import Parallel, RankError
from hycore.planning import Ep, Pp, Tp, plan

CHECKPOINTS = "By default the checkpoint's."

app = typer.Typer(
    help="Hopper kernels for Hy3- and ERNIE-style mixture-of-experts models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def info() -> None:
    """Say what was built, what was found, and which path will run."""
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count()) if torch.cuda.is_available()]
    found = {
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, "
        + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"),
    }
    _print("Built", native.build_info())
    _print("Found", found | ({str(gpu): _describe(gpu) for gpu in gpus} or {"GPUs": "none"}))
    paths = {str(device): _path(device) for device in (*gpus, torch.device("cpu"))}
    _print("Will run", paths | {"default device": str(choose_device(None))})


@app.command()
def demo(
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For the weights and the prompts.")] = 0,
) -> None:
    """Generate with a small random Hy3, and check it against the reference. Downloads nothing."""
    report = run(device, seed)
    model, continuations = report.model, report.continuations
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    _print(
        "A small Hy3 with seeded weights",
        {
            "model": f"{model.config.layers} layers, {millions:.1f} M parameters, BF16, seed {seed}",
            "device": _describe(model.device),
            "path": _path(model.device),
            "generated": f"{sum(map(len, continuations))} tokens for {len(continuations)} prompts, "
            f"starting {continuations[0][:5]}",
            "speed": f"{report.tokens_per_second:,.0f} tokens/s, with prefill",
        },
    )
    _print(
        "Against the same weights in FP32 on the CPU",
        {
            "logits": f"median error {report.logit_error:.1%} (limit {MAX_LOGIT_ERROR:.0%})",
            "tokens": f"{report.matching:.1%} the same (at least {MIN_MATCHING:.0%})",
            "result": "agrees with the reference" if report.agrees else "DISAGREES with the reference",
        },
    )
    if not report.agrees:
        raise typer.Exit(1)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder or hub id.")],
    prompt: Annotated[str, typer.Argument(help="The user's message, if there is a chat template.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt without the chat template.")
    ] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float | None, typer.Option(min=0, help=f"0 is greedy. {CHECKPOINTS}")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help=f"0 sets no limit. {CHECKPOINTS}")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help=CHECKPOINTS)] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help=CHECKPOINTS)] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help=f"1 is none. {CHECKPOINTS}")] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help=f"0 is none. {CHECKPOINTS}")] = None,
    presence_penalty: Annotated[float | None, typer.Option(help=f"0 is none. {CHECKPOINTS}")] = None,
    ignore_unsupported: Annotated[
        bool, typer.Option("--ignore-unsupported", help="Skip what hycore lacks of the generation config.")
    ] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    stop_token_id: Annotated[list[int] | None, typer.Option(help=f"May be repeated. {CHECKPOINTS}")] = None,
    draft_tokens: Annotated[int, typer.Option(min=0, max=MAX_DRAFTS, help="MTP drafts in each step.")] = 0,
    mtp_layer: Annotated[int, typer.Option(min=0, help="Which MTP layer drafts.")] = 0,
    mtp_variant: Annotated[Variant, typer.Option(help="Whose wiring of the MTP head to follow.")] = "authors",
    fp8_cache: Annotated[bool, typer.Option("--fp8-cache", help="Keep keys and values in FP8.")] = False,
    fp8_query: Annotated[bool, typer.Option("--fp8-query", help="Round the queries to FP8 too.")] = False,
    adapter: Annotated[str | None, typer.Option(help="A PEFT LoRA adapter to merge.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{', '.join(DTYPES)}. {CHECKPOINTS}")] = None,
    tp: Tp = 1,
    ep: Ep = 1,
    pp: Pp = 1,
    timeout: Annotated[float, typer.Option(help="Seconds that a rank waits for another.")] = Parallel.timeout,
) -> None:
    """Answer a prompt. The text streams to standard output, and the figures go to standard error.

    For several ranks, start it with torchrun --nproc-per-node N -m hycore generate.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    parallel = Parallel(tp, ep, pp, timeout=timeout)
    if (started := int(os.environ.get("WORLD_SIZE", 1))) > parallel.world_size == 1:
        raise ValueError(f"the job has {started} processes: share the model with --tp, --ep or --pp")
    loaded = hycore.load(model, device, DTYPES[dtype] if dtype else None, adapter, parallel)
    prints = loaded.ranks.rank == 0
    if loaded.tokenizer is None:
        raise ValueError(f"{model} has no tokenizer, so it can only be given token ids, from Python")
    if draft_tokens:
        hycore.load_draft(loaded, mtp_layer, mtp_variant)
    chat = loaded.tokenizer.chat_template and not raw
    request: Prompt = [{"role": "user", "content": prompt}] if chat else prompt
    start = time.perf_counter()
    (output,) = hycore.generate(
        loaded, [request], max_new_tokens, temperature, draft_tokens, top_k=top_k, top_p=top_p, min_p=min_p,
        repetition_penalty=repetition_penalty, frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty, seed=seed, stop_token_ids=stop_token_id,
        ignore_unsupported=ignore_unsupported, fp8_cache=fp8_cache or fp8_query, fp8_query=fp8_query,
        on_text=(lambda _, piece: print(piece, end="", flush=True)) if prints else None,
    )  # fmt: skip
    if not prints:
        return
    seconds, count = time.perf_counter() - start, len(output.token_ids)
    print()
    facts = [f"{count} tokens ({output.finish_reason}), {count / seconds:,.1f} tokens/s with prefill"]
    for i, (accepted, checked) in enumerate(zip(output.drafts_accepted, output.drafts_checked, strict=True)):
        facts.append(f"draft {i + 1}: {accepted} of {checked} accepted")
    print("; ".join(facts), file=sys.stderr)


app.command()(plan)
app.command()(bench)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU ({platform.machine()})"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _path(device: torch.device) -> str:
    return "CUDA kernels" if runs_kernels(device) else "PyTorch reference (the kernels need a Hopper GPU)"


def _print(title: str, facts: dict[str, str]) -> None:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="cyan")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, Text(value))
    Console().print(Text(title, "bold"), table)


def main() -> None:
    try:
        app(prog_name="hycore")
    except (ValueError, OSError, RankError, torch.OutOfMemoryError) as error:
        Console(stderr=True).print(Text.assemble(("error: ", "bold red"), str(error)), soft_wrap=True)
        sys.exit(2)
