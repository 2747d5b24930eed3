"""The command line of `hycore bench`."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from hycore.generation.decoding import MAX_DRAFTS
from hycore.ops.library import runs_kernels

from .measure import Contest, start_report
from .model import ModelRun
from .random_cases import draw_cases
from .report import Report
from .selection import DEFAULT_FORMATS, FORMATS, OPERATORS, ROUTINGS, Sweep, select
from .shapes import SHAPES, read_shape
from .summary import summary
from .workers import measure_in_workers
from .workload import Workload

RIVALS = {"vllm": "vllm", "compile": "triton"}  # and the package that each needs on a GPU
OWN_SIZES = "Your own sizes (the others are those of --shape or --config, or else the default's)"
WHOLE_MODEL = "A whole model, instead of the operators"
RANDOM_CASES = "Random shapes of MoE models, instead of the named ones"
SAVED = "Saved results, instead of timing"
MODES = {
    "model": (WHOLE_MODEL, ("rival", "cpu", "json")),
    "random": (RANDOM_CASES, ("rival", "cpu", "json", "op", "tune", "plot")),
    "load": (SAVED, ("cpu", "plot")),
}
"""By the option that starts it: a mode's panel, and the options of the default mode that it takes too."""


def _list_of(choices: Collection[str], note: str) -> Any:
    return typer.Option(metavar="NAMES", help=f"Any of {', '.join(choices)}. {note}")


def _size(text: str) -> Any:
    return typer.Option(min=1, metavar="N", help=text, rich_help_panel=OWN_SIZES)


def _of_model(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=WHOLE_MODEL, **options)


def bench(
    context: typer.Context,
    op: Annotated[list[str] | None, _list_of(OPERATORS, "Default: all.")] = None,
    shape: Annotated[list[str] | None, _list_of(SHAPES, "Each operator has its defaults.")] = None,
    config: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Take a shape from a model's config.json."),
    ] = None,
    format: Annotated[list[str] | None, _list_of(FORMATS, f"Default: {', '.join(DEFAULT_FORMATS)}.")] = None,
    routing: Annotated[
        list[str] | None, _list_of(ROUTINGS, "Skewed aims half of the picks of fused_experts at 8 experts.")
    ] = None,
    tokens: Annotated[list[str] | None, typer.Option(metavar="COUNTS", help="Such as 1,64,8192.")] = None,
    rival: Annotated[
        list[str] | None,
        _list_of(
            [*RIVALS, "none"], "Default on a GPU: all installed; with --random vllm; with --model none."
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Also try several tiles for vLLM's experts.")] = False,
    heads: Annotated[
        str | None,
        typer.Option(metavar="Q/KV", help="Query and KV heads, such as 32/4.", rich_help_panel=OWN_SIZES),
    ] = None,
    head_size: Annotated[int | None, _size("Channels of a head.")] = None,
    experts: Annotated[int | None, _size("Routed experts.")] = None,
    top_k: Annotated[int | None, _size("Experts per token.")] = None,
    hidden: Annotated[int | None, _size("Hidden size.")] = None,
    width: Annotated[int | None, _size("Width of an expert.")] = None,
    random: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Draw so many cases. --op keeps some.", rich_help_panel=RANDOM_CASES
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Default: a fresh one.", rich_help_panel=RANDOM_CASES)
    ] = None,
    model: Annotated[
        str | None, _of_model("A config file, folder or hub id. The weights are random.", metavar="CONFIG")
    ] = None,
    batch: Annotated[list[str] | None, _of_model("Batch sizes. Default: 1,8,32.", metavar="COUNTS")] = None,
    prompt: Annotated[int, _of_model("Tokens of each prompt before decoding.", min=1)] = Workload.prompt,
    steps: Annotated[int, _of_model("Decode steps to time.", min=1)] = Workload.steps,
    prefill: Annotated[int, _of_model("Tokens of the prompt that times prefill.", min=1)] = Workload.prefill,
    draft_tokens: Annotated[
        int, _of_model("Also time a speculative step, at the first batch size.", min=0, max=MAX_DRAFTS)
    ] = 0,
    kernels: Annotated[bool, _of_model("Show where a decode step's time goes.", "--kernels")] = False,
    no_compile: Annotated[
        bool, _of_model("Run vLLM without torch.compile, which starts minutes sooner.", "--no-compile")
    ] = False,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Time the reference path, even with a Hopper GPU.")
    ] = False,
    json: Annotated[Path, typer.Option(dir_okay=False, help="Where the results go.")] = Path(
        "hycore-bench.json"
    ),
    plot: Annotated[Path, typer.Option(dir_okay=False, help="Where the PNG goes.")] = Path(
        "hycore-bench.png"
    ),
    load: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Print and plot this JSON.", rich_help_panel=SAVED),
    ] = None,
) -> None:
    """Check the operators, then time them beside their rivals and the roofline. Or time a whole model.

    Options that take several values take them with commas between, or by being repeated.
    """
    device = torch.device("cuda" if not cpu and torch.cuda.is_available() and runs_kernels("cuda") else "cpu")
    sizes = {"head_size": head_size, "experts": experts, "top_k": top_k, "hidden": hidden, "width": width}
    with _usage_errors():
        _check_mode(context)
        for path in json, plot:
            if not path.parent.is_dir():
                raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if model is not None:
        with _usage_errors():
            rivals = _rivals(_names("--rival", rival, ["vllm", "none"]), device)
            workload = Workload(_counts("--batch", _split(batch)) or Workload.batches, prompt, steps, prefill)
            run = ModelRun(model, device, workload, draft_tokens, kernels)
        return run.report(json, vllm="vllm" in rivals, compiled=not no_compile)

    with _usage_errors():
        operators = _names("--op", op, OPERATORS)
        rivals = _rivals(_names("--rival", rival, [*RIVALS, "none"]), device, ["vllm"] if random else RIVALS)
        if random:
            seed = secrets.randbelow(10**6) if seed is None else seed
            sweeps = draw_cases(random, seed, device)
            if not (sweeps := [x for x in sweeps if x.case.operator in (operators or OPERATORS)]):
                raise ValueError(f"nothing to time: --op has none of the {random} cases of --seed {seed}")
        else:
            named = [SHAPES[name] for name in _names("--shape", shape, SHAPES)]
            sweeps = select(
                device,
                operators,
                shapes=[*named, read_shape(config)] if config else named,
                sizes={name: size for name, size in (sizes | {"heads": _heads(heads)}).items() if size},
                formats=_names("--format", format, FORMATS),
                routings=_names("--routing", routing, ROUTINGS),
                tokens=_counts("--tokens", _split(tokens)),
            )
        report = Report.load(load) if load else None

    if report:
        typer.echo("\n".join([report.heading(), *(row.line() for row in report.rows)]))
    else:
        report = replace(start_report(device), seed=seed)
        _run(report, sweeps, Contest(report.ceilings, rivals, tune), json)
    if report.seed is not None:
        typer.echo("\n".join(summary(report.rows)))

    from .plot import draw  # matplotlib is slow to import

    draw(report, plot)
    typer.echo(f"\nWrote {plot}" if load else f"\nWrote {json} and {plot}")
    if failed := sum("hycore" in row.failures for row in report.rows):
        typer.echo(f"hycore failed in {failed} of {len(report.rows)} rows", err=True)
        raise typer.Exit(1)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _check_mode(context: typer.Context) -> None:
    """Refuse an option that would be ignored."""
    mode = next((name for name in MODES if context.params[name] is not None), None)
    modes = {panel: name for name, (panel, _) in MODES.items()}
    for option in context.command.params:
        source = context.get_parameter_source(str(option.name))
        if source is None or source.name != "COMMANDLINE":
            continue
        own = modes.get(getattr(option, "rich_help_panel", ""))
        if own != mode and not (mode and option.name in MODES[mode][1]):
            raise ValueError(option.opts[0] + (f" does not go with --{mode}" if mode else f" needs --{own}"))


def _run(report: Report, sweeps: list[Sweep], contest: Contest, path: Path) -> None:
    typer.echo(report.heading())
    torch.cuda.empty_cache()  # of what the ceilings took
    if report.seed is not None and contest.rivals:
        rows = measure_in_workers(contest, sweeps)
    else:
        rows = (row for sweep in sweeps for row in contest.rows(sweep))
    for row in rows:
        report.rows.append(row)
        report.save(path)
        typer.echo(row.line())


def _split(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(part.strip() for value in values or [] for part in value.split(",")))


def _names(option: str, values: list[str] | None, choices: Collection[str]) -> list[str]:
    names = _split(values)
    for name in names:
        if name not in choices:
            raise ValueError(f"{option} takes {', '.join(choices)}; got {name!r}")
    return names


def _counts(option: str, texts: Sequence[str]) -> list[int]:
    for text in texts:
        if not text.isdecimal() or int(text) == 0:
            raise ValueError(f"{option} takes positive whole numbers; got {text!r}")
    return [int(text) for text in texts]


def _heads(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if text.count("/") != 1:
        raise ValueError(f"--heads takes query and KV heads, such as 32/4; got {text!r}")
    return tuple(_counts("--heads", text.split("/")))


def _rivals(names: list[str], device: torch.device, default: Collection[str] = ()) -> list[str]:
    if not names and device.type == "cuda":
        return [name for name in default if find_spec(RIVALS[name])]
    if "vllm" in names and not (device.type == "cuda" and find_spec("vllm")):
        raise ValueError("--rival vllm needs vLLM to be installed, and a Hopper GPU")
    return [name for name in names if name != "none"]
