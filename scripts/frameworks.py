"""Times whole models through dnnjit's front ends, beside eager PyTorch, Inductor and ONNX Runtime.

Each row's results are saved when it ends, and a later run does only what is missing. `--prepare` downloads and exports
the models, and times nothing. Exits with 1 where a contender fails or gives wrong values.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import platformdirs
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import dnnjit as dj
import dnnjit.torch
from dnnjit.bench.timing import Budget, race
from dnnjit.frontends.limits import describe, measure_limits

MODELS = {
    "resnet50": ("ResNetForImageClassification", "microsoft/resnet-50"),
    "minilm": ("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "bert": ("BertModel", "google-bert/bert-base-uncased"),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224"),
    "gpt2": ("GPT2LMHeadModel", "openai-community/gpt2"),
    "whisper": ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
    "smollm2": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "tiny": ("GPT2LMHeadModel", None),  # random, to check this script
}
# Those of `torch.compile`, each with its back end and options.
COMPILED = {
    "inductor": ("inductor", None),
    "inductor-frozen": ("inductor", {"freezing": True}),
    "dnnjit": ("dnnjit", None),
    "dnnjit-frozen": ("dnnjit", {"freeze": True}),
    "dnnjit-s8": ("dnnjit", {"weights": "s8"}),
    "dnnjit-s4": ("dnnjit", {"weights": "s4"}),
}
CONTENDERS = ("eager", "onnxruntime", *COMPILED, "dnnjit-onnx")
USUAL = ("eager", "onnxruntime", "inductor", "inductor-frozen", "dnnjit", "dnnjit-frozen")
RIVALS, OURS = ("eager", "onnxruntime", "inductor", "inductor-frozen"), "dnnjit-frozen"
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-1}  # of the largest result


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    tokens: int = 0
    cached: int = 0  # tokens in the KV cache, when decoding
    dtype: Any = torch.float32

    @property
    def shape(self) -> str:
        size = f"decode{self.cached}" if self.cached else f"{self.batch}x{self.tokens}" if self.tokens else self.batch
        return f"{self.model}-{size}"

    @property
    def name(self) -> str:
        return self.shape + "-bf16" * (self.dtype is torch.bfloat16)


ROWS = {
    row.name: row
    for row in [
        *(Row("minilm", *size) for size in ((1, 16), (8, 128))),
        Row("minilm", 1, 128, dtype=torch.bfloat16),
        *(Row("resnet50", batch) for batch in (1, 8)),
        *(Row("bert", *size) for size in ((1, 16), (4, 128))),
        Row("bert", 1, 16, dtype=torch.bfloat16),
        *(Row("vit", batch) for batch in (1, 4)),
        *(Row("gpt2", *size) for size in ((1, 128), (1, 1, 128))),
        Row("gpt2", 1, 1, 128, torch.bfloat16),
        *(Row("whisper", *size) for size in ((1, 4), (2, 64))),
        *(Row("smollm2", *size, dtype=torch.bfloat16) for size in ((1, 128), (1, 1, 128))),
        Row("tiny", 1, 1, 8),
    ]
}


class Step(torch.nn.Module):
    """One call of a model, from tensors to tensors. Decoding takes the cache, and gives it back one token longer."""

    def __init__(self, row: Row) -> None:
        super().__init__()
        torch.manual_seed(0)
        kind, repository = getattr(transformers, MODELS[row.model][0]), MODELS[row.model][1]
        if repository:
            self.model = kind.from_pretrained(repository, dtype=row.dtype)
        else:
            self.model = kind(kind.config_class(n_embd=16, n_layer=1, n_head=2))
        self.row, config = row, self.model.config
        ids = torch.randint(1000, 2000, (row.batch, row.tokens))
        if not row.tokens:
            self.inputs = [torch.randn(row.batch, 3, 224, 224)]
        elif row.model == "whisper":
            self.inputs = [torch.randn(row.batch, config.num_mel_bins, 2 * config.max_source_positions), ids]
        elif row.cached:
            with torch.no_grad():
                cache = self.model.eval()(torch.randint(1000, 2000, (row.batch, row.cached))).past_key_values
            self.inputs = [ids, *(x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values))]
        else:
            self.inputs = [ids]
        self.eval()

    def forward(self, first: Any, *rest: Any) -> Any:
        if self.row.model == "whisper":
            return (self.model(first, decoder_input_ids=rest[0], use_cache=False)[0],)
        if not self.row.tokens or not self.model.can_generate():
            return (self.model(first)[0],)
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(rest[::2], rest[1::2])):
            cache.update(keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values  # not the copies that `update` made
        logits = self.model(first, past_key_values=cache, logits_to_keep=1)[0]
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def exported(row: Row, folder: Path) -> Path:
    """Always in f32, since ONNX Runtime has no bf16 kernels for the CPU."""
    path = folder / f"{row.shape}.onnx"
    if not path.exists():
        step, unfinished = Step(Row(row.model, row.batch, row.tokens, row.cached)), path.with_suffix(".part")
        names = [f"x{i}" for i in range(len(step.inputs))]
        # This exporter lacks grouped queries, and the `diff` that looks for packed sequences.
        with (
            patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", return_value=False),
            patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        ):
            torch.onnx.export(step, tuple(step.inputs), unfinished, input_names=names, opset_version=20, dynamo=False)
        unfinished.rename(path)
    return path


def demands(step: Step) -> dict[str, float]:
    """The products' arithmetic, and the bytes of the weights that are read whole."""

    def attention(q: Any, k: Any, *_: Any, **__: Any) -> int:
        return 4 * prod(q) * k[-2]

    known = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=known) as counter:
        step(*step.inputs)
    layers = [module for module in step.modules() if not isinstance(module, torch.nn.Embedding)]
    weights = {weight for module in layers for weight in module.parameters(recurse=False)}
    return {"flops": counter.get_total_flops(), "bytes": sum(weight.nbytes for weight in weights)}


def contender(name: str, step: Step, folder: Path) -> Callable[[], Any]:
    if name == "eager":
        return lambda: step(*step.inputs)
    if name in COMPILED:
        backend, options = COMPILED[name]
        compiled = torch.compile(step, backend=backend, options=options, dynamic=False)
        return lambda: compiled(*step.inputs)
    if name == "onnxruntime":
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(str(exported(step.row, folder)), settings)
    else:
        from dnnjit.onnx import Session

        session = Session(str(exported(step.row, folder)))
    feeds = {f"x{i}": (x.float() if x.is_floating_point() else x).numpy() for i, x in enumerate(step.inputs)}
    return lambda: session.run(None, feeds)


def started(name: str, step: Step, expected: Any, folder: Path) -> tuple[Callable[[], Any], dict[str, Any]]:
    """The contender after its first call, and what that showed."""
    if "onnx" in name:
        exported(step.row, folder)
    dnnjit.torch.report(clear=True)
    start = time.perf_counter()
    found = torch.as_tensor((call := contender(name, step, folder))()[0]).float()
    record: dict[str, Any] = {"first": time.perf_counter() - start}
    record["error"] = float((found - expected).abs().max() / expected.abs().max())
    if name in COMPILED and name.startswith("dnnjit"):
        report = dnnjit.torch.report()
        record |= {"own": report.seconds, "fallbacks": [each.operator for each in report.fallbacks]}
    if not record["error"] <= TOLERANCE[step.row.dtype] and "weights" not in (COMPILED.get(name, (0, 0))[1] or ()):
        record["failure"] = f"wrong values: {record['error']:.2g} of the largest"
    return call, record


def run_row(row: Row, names: list[str], results: dict[str, Any], arguments: argparse.Namespace) -> None:
    step, calls = Step(row), {}
    expected = step(*step.inputs)[0].float()
    if "demands" not in results:
        results["demands"] = demands(step)
    for name in names:
        try:
            calls[name], results[name] = started(name, step, expected, arguments.folder)
            results[name]["cold"] = arguments.cold
        except Exception as error:
            results[name] = {"failure": f"{type(error).__name__}: {str(error).splitlines()[0]}"}
    for name, timing in zip(calls, [] if arguments.prepare else race(list(calls.items()), Budget(arguments.seconds))):
        results[name] |= {"ms": 1e3 * timing.best, "mean ms": 1e3 * timing.mean}
    for name in names:
        print(row.name, name, results[name].get("failure", "") if arguments.prepare else results[name], file=sys.stderr)


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---", *["---:"] * (len(head) - 1)], *rows])


def figure(value: float | None, unit: str = "") -> str:
    return "" if value is None else f"{value:.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"


def floor(demand: dict[str, float], limits: dict[str, Any]) -> float:
    """Milliseconds, for the arithmetic at the peak, or for reading the weights from the level that holds them."""
    bandwidth = next(speed for capacity, speed in limits["reads"] if demand["bytes"] <= capacity)
    return 1e3 * max(demand["flops"] / limits["flops"], demand["bytes"] / bandwidth)


def tables(saved: dict[str, Any]) -> str:
    rows = {name: saved["rows"][name] for name in ROWS if name in saved["rows"]}
    names = [name for name in CONTENDERS if any(name in row for row in rows.values())]
    speeds, starts, gains = [], [], ([], [])
    for title, row in rows.items():
        times = {name: row[name]["ms"] for name in names if name in row and "failure" not in row[name]}
        rivals = [times.get("eager"), min((times[name] for name in RIVALS if name in times), default=None)]
        ratios = [rival / times[OURS] if rival and OURS in times else None for rival in rivals]
        for listed, ratio in zip(gains, ratios):
            listed += [ratio] if ratio else []
        cells = ["failed" if "failure" in row.get(name, ()) else figure(times.get(name)) for name in names]
        speeds.append(
            [title, figure(floor(row["demands"], saved["limits"])), *cells, *(figure(r, "x") for r in ratios)]
        )
        ours, theirs = row.get(OURS, {}), row.get("inductor-frozen", {})
        if "own" in ours:
            tracing = ours["first"] - ours["own"]
            parts = [tracing, ours["own"], theirs["first"] - tracing if "first" in theirs else None]
            caches = " / ".join("empty" if each["cold"] else "kept" for each in (ours, theirs) if "cold" in each)
            starts.append([title, *map(figure, parts), caches])
    means = [figure(geometric_mean(listed), "x") if listed else "" for listed in gains]
    speeds.append(["Geometric mean", *[""] * (len(names) + 1), *means])
    return "\n\n".join(
        [
            f"{saved['machine']}. Milliseconds a call, the best of each contender's; the ratios are {OURS}'s.",
            markdown(["Row", "Floor", *names, "Over eager", "Over the fastest"], speeds),
            "Seconds to compile, frozen. Inductor's part is its first call less the tracing that both need.",
            markdown(["Row", "Tracing", "dnnjit", "Inductor", "Caches"], starts),
        ]
    )


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=[name for name in ROWS if "tiny" not in name])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=USUAL)
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("dnnjit-frameworks"))
    parser.add_argument("--results", type=Path, help="the file of results; by default, results.json in the folder")
    parser.add_argument("--prepare", action="store_true", help="download and export, and time nothing")
    parser.add_argument("--warm", action="store_true", help="with --prepare: also fill the compilers' caches")
    parser.add_argument("--cold", action="store_true", help="start both compilers with empty caches")
    parser.add_argument("--again", action="store_true", help="time these rows and contenders even if they are saved")
    parser.add_argument("--seconds", type=float, default=1.0, help="of calls, for each contender in each row")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no row after so long")
    return parser.parse_args()


def measured(arguments: argparse.Namespace, path: Path) -> dict[str, Any]:
    saved = json.loads(path.read_text()) if path.exists() and not arguments.prepare else {"rows": {}}
    if "limits" not in saved and not arguments.prepare:
        with dj.config(threads=torch.get_num_threads()):
            limits, machine = measure_limits(), f"{describe()['CPU']}, {torch.get_num_threads()} threads"
        reads = [(level.capacity, level.read) for level in limits.bandwidths]
        saved |= {"machine": machine, "limits": {"flops": limits.flops, "reads": reads}}
    end = time.monotonic() + 60 * arguments.minutes
    for row in [ROWS[name] for name in arguments.rows]:
        results = saved["rows"].get(row.name, {})
        missing = [n for n in arguments.contenders if arguments.again or "failure" in results.get(n, ["failure"])]
        if arguments.prepare and not arguments.warm:
            missing = [name for name in missing if name in ("eager", "onnxruntime")] or ["eager"]
        if missing and time.monotonic() < end:
            run_row(row, missing, saved["rows"].setdefault(row.name, results), arguments)
            if not arguments.prepare:
                path.write_text(json.dumps(saved, indent=1))
            torch.compiler.reset()
            gc.collect()
    return saved


def main() -> int:
    arguments = parsed()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as empty, torch.no_grad():
        if arguments.cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{empty}/inductor"
            dj.config(cache_dir=f"{empty}/dnnjit")
        for backend in {COMPILED[name][0] for name in arguments.contenders if name in COMPILED}:
            if arguments.warm or not arguments.prepare:  # so that no row pays for imports and for probing the CPU
                torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
        saved = measured(arguments, arguments.results or arguments.folder / "results.json")
    if not arguments.prepare:
        print(tables(saved))
    return int(any("failure" in each for row in saved["rows"].values() for each in row.values()))


if __name__ == "__main__":
    sys.exit(main())
