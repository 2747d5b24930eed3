"""The `hycore` command."""

import platform
import sys
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hycore.bench.command import bench
from hycore.demo import MAX_LOGIT_ERROR, MIN_MATCHING, run
from hycore.models.placement import choose_device
from hycore.ops.library import native, runs_kernels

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
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        Console(stderr=True).print(Text.assemble(("error: ", "bold red"), str(error)), soft_wrap=True)
        sys.exit(2)
