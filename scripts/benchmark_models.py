"""Time whole transformers models on the CPU: `patch`, `extend_context` or `swap` against stock.

    python scripts/benchmark_models.py [MODEL ...]
    python scripts/benchmark_models.py --extend 8192 [MODEL ...]
    python scripts/benchmark_models.py --swap rotary [MODEL ...]

The two sides share their weights and take turns, so that drift in the machine's speed hits both alike.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from benchmarks.harness import steady_allocator
from transformers import AutoModelForCausalLM

from torch_rope import extend_context, patch, swap

MODELS = ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
Step = Callable[[], object]


def prefill(model: Any, tokens: torch.Tensor) -> Step:
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1))


@torch.no_grad()
def decode(model: Any, tokens: torch.Tensor) -> Step:
    cache = model(tokens[:, :-1], logits_to_keep=1, use_cache=True).past_key_values

    @torch.no_grad()
    def step() -> None:
        model(tokens[:, -1:], past_key_values=cache, use_cache=True)
        cache.crop(-1)

    return step


def train(model: Any, tokens: torch.Tensor) -> Step:
    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def twin(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def race(stock: Step, ours: Step, seconds: float) -> tuple[float, float, float]:
    """Median milliseconds of each side, and the median of ours over stock within a turn."""
    times: dict[Step, list[float]] = {stock: [], ours: []}
    order = [stock, ours]
    for step in order:
        step()
    deadline = time.perf_counter() + seconds
    while len(times[ours]) < 2 or time.perf_counter() < deadline:
        order.reverse()
        for step in order:
            start = time.perf_counter()
            step()
            times[step].append(1000 * (time.perf_counter() - start))
    ratio = statistics.median(b / a for a, b in zip(times[stock], times[ours], strict=True))
    return statistics.median(times[stock]), statistics.median(times[ours]), ratio


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub ids or folders")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=8.0, help="for each row")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--extend", type=int, metavar="LENGTH", help="taken as 4x the trained length")
    change.add_argument("--swap", metavar="KIND")
    options = parser.parse_args()
    steady_allocator()
    print(f"{options.dtype}, {torch.get_num_threads()} threads\n")
    print("| Model | Work | Stock, ms | Ours, ms | Ours / stock |\n|---|---|---|---|---|")
    for name in options.models:
        stock = AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype)
        ours = twin(stock)
        if longest := options.extend:
            extend_context(ours, longest, trained_length=longest // 4)
            rows = [(work, length) for length in (longest // 4, longest) for work in (prefill, decode)]
        else:
            swap(ours, options.swap) if options.swap else patch(ours)
            rows = [(prefill, 512), (decode, 128), (train, 256)]
        for work, length in rows:
            tokens = torch.randint(stock.config.vocab_size, (1, length))
            theirs, mine, ratio = race(work(stock, tokens), work(ours, tokens), options.seconds)
            print(
                f"| {name} | {work.__name__}, {length} tokens | {theirs:.1f} | {mine:.1f} | {ratio:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
