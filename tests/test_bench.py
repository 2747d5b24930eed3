import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import typer
from typer.testing import CliRunner

import hycore
from hycore.bench import workload
from hycore.bench.case import Setting
from hycore.bench.combine import Combine
from hycore.bench.command import bench
from hycore.bench.decode_step import OperatorCall, Read
from hycore.bench.experts import Experts
from hycore.bench.kernel_times import Launch, attribute, lines
from hycore.bench.linear import Linear
from hycore.bench.measure import Contest
from hycore.bench.paged_attention import PagedAttention
from hycore.bench.picks import random_picks
from hycore.bench.random_cases import draw_cases
from hycore.bench.report import Report, Row, Timing
from hycore.bench.selection import FORMATS, OPERATORS
from hycore.bench.shapes import SHAPES
from hycore.bench.summary import summary
from hycore.bench.timer import Ceilings
from hycore.bench.workers import measure_in_workers
from hycore.bench.workload import FEW_TOKENS, Workload

PNG = b"\x89PNG"
CPU = torch.device("cpu")
SMALL_MODEL = {
    "model_type": "hy_v3",
    "vocab_size": 1024,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_nextn_predict_layers": 1,
    "dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "kv_cache_scheme": "static",
    },
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    app = typer.Typer(rich_markup_mode=None)
    app.command()(bench)
    return lambda arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture
def saved(tmp_path):
    return lambda: json.loads((tmp_path / "hycore-bench.json").read_bytes())


def test_default_run_on_a_cpu_says_so_and_writes_results_and_a_plot(run, saved, tmp_path):
    result = run("--cpu")
    assert result.exit_code == 0, result.output
    assert "reference path" in result.output
    report = saved()
    assert report["card"] == "CPU"
    assert report["versions"]["torch"] == torch.__version__
    assert all(ceiling > 0 for ceiling in report["ceilings"].values())
    assert {row["operator"] for row in report["rows"]} == set(OPERATORS)
    assert (tmp_path / "hycore-bench.png").read_bytes().startswith(PNG)


def test_every_operator_passes_its_check_in_every_format(run, saved, device):
    where = "--cpu" if device.type == "cpu" else ""
    result = run(
        f"{where} --shape tiny --format {','.join(FORMATS)} --routing uniform,skewed "
        "--tokens 3 --tokens 300 --rival none"
    )
    assert result.exit_code == 0, result.output
    rows = saved()["rows"]
    assert [(row["operator"], row["format"], row["routing"], row["tokens"]) for row in rows] == [
        (name, format, routing, tokens)
        for name, case in OPERATORS.items()
        for format in FORMATS
        for routing in case.routings
        for tokens in (3, 300)
        if format in case.formats
    ]
    for row in rows:
        ours = row["timings"]["hycore"]
        assert min(row["floor_us"], ours["us"], ours["host_us"]) > 0
        assert 0 <= ours["mean_error"] <= ours["worst_error"]


@pytest.mark.parametrize("shape", ["hy3-ep8", "ernie-21b", "qwen3-235b", "deepseek-v3-tp8"])
def test_own_sizes_replace_those_of_a_named_shape(run, saved, shape):
    result = run(
        f"--cpu --shape {shape} --heads 6/2 --head-size 32 --experts 32 --top-k 3 --hidden 192 "
        "--width 160 --format bf16,fp8-block --tokens 5"
    )
    assert result.exit_code == 0, result.output
    rows = saved()["rows"]
    assert {row["shape"] for row in rows} == {"6/2x32", f"{shape}*"}
    sizes = {"experts": 32, "top_k": 3, "hidden": 192, "width": 160, "scoring": SHAPES[shape].scoring}
    assert all(sizes.items() <= row["sizes"].items() for row in rows)


def test_a_model_config_gives_the_shape(run, saved, tmp_path):
    config = {
        "model_type": "hy_v3",
        "vocab_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_experts": 10,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "num_shared_experts": 2,
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "static"},
    }
    (tmp_path / "small").mkdir()
    (tmp_path / "small/config.json").write_text(json.dumps(config))
    assert (
        run(
            "--cpu --config small/config.json --op rope_norm_store,moe_layer --format fp8 --tokens 7"
        ).exit_code
        == 0
    )
    rope, layer = saved()["rows"]
    assert (rope["shape"], layer["shape"]) == ("6/3", "small")
    assert {"experts": 10, "top_k": 2, "hidden": 64, "width": 96, "shared_experts": 2}.items() <= layer[
        "sizes"
    ].items()


def test_saved_results_are_printed_and_plotted_again(run, tmp_path):
    first = run("--cpu --op combine --tokens 2,9 --json saved.json")
    again = run("--load saved.json --plot again.png")
    assert again.exit_code == 0
    assert again.output.splitlines()[:-1] == first.output.splitlines()[:-1]
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "hycore-bench.png").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--op attention", "--op takes rope_norm_store"),
        ("--shape llama", "--shape takes hy3"),
        ("--format int4", "--format takes bf16"),
        ("--routing random", "--routing takes uniform"),
        ("--rival sglang", "--rival takes vllm"),
        ("--rival vllm", "Hopper GPU"),
        ("--tokens 4,0", "--tokens takes positive"),
        ("--tokens many", "--tokens takes positive"),
        ("--heads 8", "--heads takes query and KV heads"),
        ("--heads 8/3", "multiple of the KV heads"),
        ("--head-size 7", "must be even"),
        ("--width 0", "--width"),
        ("--experts 4 --top-k 5", "at most the 4 experts"),
        ("--shape hy3-ep8 --experts 20", "multiple of 8"),
        ("--op combine --format fp8", "nothing to time"),
        ("--op rope_norm_store --shape deepseek-v3-tp8", "nothing to time"),
        ("--json missing/results.json", "no folder missing"),
        ("--config other.json", "no model_type"),
        ("--seed 3", "--seed needs --random"),
        ("--random 3 --tokens 5", "--tokens does not go with --random"),
        ("--random 3 --model other.json", "--random does not go with --model"),
        ("--random 1 --seed 0 --op combine", "nothing to time"),
        ("--kernels", "--kernels needs --model"),
        ("--model other.json", "no model_type"),
        ("--model other.json --op linear", "--op does not go with --model"),
        ("--model other.json --rival compile", "--rival takes vllm, none"),
        ("--model other.json --batch 0", "--batch takes positive"),
        ("--load other.json --op linear", "--op does not go with --load"),
        ("--load missing.json", "does not exist"),
        ("--load other.json", "does not hold the results"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, tmp_path, arguments, cause):
    (tmp_path / "other.json").write_text("{}")
    result = run(f"--cpu {arguments}")
    assert result.exit_code == 2
    assert cause in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["other.json"]


@pytest.mark.parametrize(
    ("operator", "function", "spoil"),
    [
        ("rope_norm_store", "rope_norm_store", lambda result, *args: result[0][-1, 0].neg_()),
        ("rope_norm_store", "rope_norm_store", lambda result, *args: args[5].zero_()),
        ("grouped_topk+dispatch", "grouped_topk_dispatch", lambda result, *args: result[0][-1].mul_(1.001)),
        ("route+dispatch", "route_dispatch", lambda result, *args: result[2].order.zero_()),
        ("paged_attention", "paged_attention", lambda y, *args: y[-1, -1].mul_(1.02)),
        ("prompt_attention", "paged_attention", lambda y, *args: y[-1, -1].mul_(1.02)),
        ("combine", "combine", lambda y, *args: y[-1, 0].fill_(torch.nan)),
        ("fused_experts", "fused_experts", lambda y, *args: y[-1].mul_(1.05)),
        ("moe_layer", "fused_moe", lambda y, *args: y[-1].mul_(1.05)),
        ("norm_moe", "norm_moe", lambda result, *args: result[0][-1].mul_(1.05)),
        ("rms_norm", "rms_norm", lambda result, *args: result[0][-1].mul_(1.02)),
        ("swiglu+linear", "linear", lambda y, *args: y[-1].mul_(1.02)),
    ],
    ids=[
        "query",
        "cache",
        "weights",
        "plan",
        "one head",
        "one head of a prompt",
        "nan",
        "one row",
        "layer",
        "normed layer",
        "norm",
        "product",
    ],
)
def test_a_wrong_result_fails_the_command_and_is_not_timed(
    run, saved, monkeypatch, operator, function, spoil
):
    right = getattr(hycore, function)

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        spoil(result, *args)
        return result

    monkeypatch.setattr(hycore, function, wrong)
    result = run(f"--cpu --op {operator} --format bf16,fp32 --tokens 300")
    assert result.exit_code == 1
    assert "hycore FAILED" in result.output
    (row,) = saved()["rows"]
    assert "wrong result" in row["failures"]["hycore"]
    assert row["timings"] == {}


def test_a_failing_rival_is_reported_and_the_run_goes_on(run, saved, monkeypatch):
    def rival(case):
        if case.tokens == 1:
            raise RuntimeError("no kernel for one token")
        return {
            "wrong": case.calls(lambda *args: -hycore.combine(*args)),
            "right": case.calls(hycore.combine),
        }

    monkeypatch.setattr(Combine, "compiled", rival)
    result = run("--cpu --op combine --tokens 1,2 --rival compile")
    assert result.exit_code == 0
    failed, passed = saved()["rows"]
    assert failed["failures"] == {"compile": "RuntimeError: no kernel for one token"}
    assert "compile FAILED" in result.output
    ours, theirs = passed["timings"]["hycore"], passed["timings"]["compile"]
    assert theirs["variant"] == "right"
    assert "wrong result" in theirs["variants"]["wrong"]
    assert f"{theirs['us'] / ours['us']:.2f}x" in result.output


def test_an_interrupted_run_keeps_its_rows(run, saved, monkeypatch):
    right = hycore.combine

    def interrupted(rows, weights, plan):
        if len(weights) == 3:
            raise KeyboardInterrupt
        return right(rows, weights, plan)

    monkeypatch.setattr(hycore, "combine", interrupted)
    assert run("--cpu --op combine --tokens 1,2,3").exit_code != 0
    assert [row["tokens"] for row in saved()["rows"]] == [1, 2]


@pytest.mark.parametrize("top_k", [3, 8])
def test_skewed_routing_aims_half_of_the_picks_at_eight_experts(top_k):
    _, ids = random_picks(Setting(replace(SHAPES["hy3"], top_k=top_k), "bf16", "skewed", CPU), 1000)
    assert ids.flatten().bincount().topk(8).values.sum() == ids.numel() // 2
    assert (ids.sort().values.diff() > 0).all()


def test_the_floor_counts_only_local_experts_that_are_hit():
    shape = replace(SHAPES["tiny"], ranks=2)
    experts = Experts(Setting(shape, "fp8", "uniform", CPU), shared=1)
    size = 3 * shape.hidden * shape.width
    bytes_moved, operations = experts.work(torch.tensor([[[0, 5], [5, 15]]]))
    assert bytes_moved == (2 + 1) * size + 2 * 2 * shape.hidden * 2
    assert operations == 2 * (3 + 2) * size


def test_random_cases_are_summed_up_and_can_be_drawn_again(run, saved, tmp_path):
    first = run("--cpu --random 8 --seed 5")
    assert first.exit_code == 0, first.output
    assert "--seed 5" in first.output
    assert "geometric mean" in first.output
    assert (tmp_path / "hycore-bench.png").read_bytes().startswith(PNG)
    assert run("--load hycore-bench.json").output.splitlines()[:-1] == first.output.splitlines()[:-1]

    def cases():
        return [(row["operator"], row["format"], row["tokens"], row["sizes"]) for row in saved()["rows"]]

    everything = cases()
    operator = everything[-1][0]
    run(f"--cpu --random 8 --seed 5 --op {operator}")
    assert cases() == [case for case in everything if case[0] == operator]


def test_random_cases_cover_every_form_and_fit_the_kernels():
    sweeps = draw_cases(2000, 0, torch.device("cuda"))
    assert sweeps[:50] == draw_cases(50, 0, torch.device("cuda")) != draw_cases(50, 1, torch.device("cuda"))
    assert {(x.case, x.setting.format, x.setting.routing) for x in sweeps} == {
        (case, format, routing)
        for case in OPERATORS.values()
        for format in case.formats
        for routing in case.routings
    }
    tokens = [x.tokens[0] for x in sweeps if not x.setting.requests]
    assert min(tokens) == 1 and 30_000 < max(tokens) <= 32_768
    assert all(x.setting.shape.hidden % 64 == x.setting.shape.width % 32 == 0 for x in sweeps)


@pytest.mark.heavy
def test_workers_give_the_same_rows_in_order(device):
    contest, sweeps = Contest(Ceilings(1, 1, 1), [], False), draw_cases(3, 2, device)
    here = [row for sweep in sweeps for row in contest.rows(sweep)]
    for ours, theirs in zip(here, measure_in_workers(contest, sweeps), strict=True):
        assert replace(ours, timings={}) == replace(theirs, timings={})
        assert theirs.timings["hycore"].mean_error == pytest.approx(ours.timings["hycore"].mean_error)


def timed_row(tokens, **times):
    timings = {name: Timing("", us, 1, 0, 0, {}) for name, us in times.items()}
    return Row("combine", "", "bf16", "uniform", tokens, {}, 1, timings)


def test_the_summary_leaves_out_what_failed():
    rows = [timed_row(1, hycore=2, vllm=16), timed_row(2, hycore=8, vllm=4), timed_row(3, hycore=4)]
    text = "\n".join(summary([*rows, timed_row(4, vllm=1)]))
    assert "all 3 25% 2 2.00x 0.50x 1 of 2 cases" in " ".join(text.split())
    assert text.index(rows[1].line()) < text.index(rows[0].line())


@pytest.mark.parametrize("case", [PagedAttention, Linear])
def test_tick_labels_do_not_overlap(case, tmp_path, monkeypatch):
    from hycore.bench import plot

    figures, save = [], plot.Figure.savefig
    monkeypatch.setattr(
        plot.Figure, "savefig", lambda figure, *a, **k: figures.append(figure) or save(figure, *a, **k)
    )
    rows = [timed_row(tokens, hycore=2, vllm=3) for tokens in case.default_tokens]
    plot.draw(Report("", "", {}, Ceilings(1, 1, 1), rows), tmp_path / "plot.png")
    for axes in figures[0].axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert len(boxes) > 1
        assert not any(a.overlaps(b) for a, b in pairwise(boxes))


def test_a_whole_model(run, saved, tmp_path, monkeypatch, device):
    monkeypatch.setattr(workload, "ENOUGH_S", 0)
    (tmp_path / "model.json").write_text(json.dumps(SMALL_MODEL))
    where = "--cpu" if device.type == "cpu" else "--kernels"
    result = run(
        f"{where} --model model.json --batch 1,12 --prompt 9 --steps 4 --prefill 40 --draft-tokens 2"
    )
    assert result.exit_code == 0, result.output
    assert "an FP8 cache" in result.output
    rows = {row["case"]: row for row in saved()["rows"]}
    one, many = "decode, batch 1", "decode, batch 12"
    assert list(rows) == ["start-up", one, many, f"{one}, 2 drafted", "prefill 40"]
    assert rows[one]["experts_hit"] == 2
    assert rows[many]["experts_hit"] == pytest.approx(16 * (1 - (14 / 16) ** 12), abs=2.5)
    assert 0 < rows[one]["floor_ms"] < rows[many]["floor_ms"]
    assert 0 < rows["prefill 40"]["floor_ms"] < rows["prefill 40"]["ms"]
    if device.type == "cuda":
        assert all(share["us"] > 0 for share in rows[one]["kernels"])
        assert {share["name"]: share["count"] for share in rows[one]["kernels"]}["norm_moe"] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--prefill 9999", "10000 positions"), ("--draft-tokens 1", "MTP head"), ("--kernels", "Hopper GPU")],
)
def test_what_a_model_cannot_do_is_refused(run, tmp_path, arguments, cause):
    config = SMALL_MODEL | {"max_position_embeddings": 9000, "num_nextn_predict_layers": 0}
    (tmp_path / "model.json").write_text(json.dumps(config))
    result = run(f"--cpu --model model.json {arguments}")
    assert result.exit_code == 2
    assert cause in result.output


def test_a_step_is_timed_without_what_a_call_does_once(monkeypatch):
    now, cold = [0.0], [30.0, 2.0]

    def generate(prompts, tokens):
        steps = tokens // 2  # as if every draft held
        now[0] += (cold.pop() if cold else 0) + 0.4 + 0.003 * steps
        return steps

    monkeypatch.setattr(workload.time, "perf_counter", lambda: now[0])
    assert Workload(steps=10 * FEW_TOKENS).decode_ms(generate, [[0]]) == pytest.approx(3)


def test_overlapping_kernels_are_charged_from_end_to_end():
    calls = [OperatorCall("moe", [Read("gate", 100), Read("product", 2000), Read("product", 1000)])]
    names = ["gate", "sort", "product", "product"]
    eager = [Launch(i, i + 1, name, i) for i, name in enumerate(["spin_kernel", *names, "spin_kernel"])]
    spans = [(0, 2), (1, 3), (2, 9), (3, 12), (13, 14)]
    replays = [
        Launch(at + start, at + end + (at == 200), name, at)
        for at in (100, 200, 300)
        for (start, end), name in zip(spans, [*names, "argmax"], strict=True)
    ]
    moe, rest = shares = attribute(eager + replays, calls)
    assert [(x.us, x.size) for x in moe.kernels.values()] == [(2, 100), (1, 0), (6, 2000), (3, 1000)]
    assert (moe.us, moe.size, rest.us) == (12, 3100, 2)
    assert list(lines(shares, read_tb_s=0.001))[-1].split()[3:5] == ["14.00", "3.10"]


def test_importing_the_command_loads_neither_matplotlib_nor_vllm():
    code = "import sys, hycore.bench.command; assert not {'matplotlib', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
