"""Time and peak memory of T5, BLOOM and MPT on the CPU, stock against patched. It needs Linux.

    python scripts/benchmark_biases.py [--lengths 512 4096] [--work forward] [MODEL ...]

The models are random, with 2 layers of width 512 and 8 heads. T5 has those in each stack, and its decoder
reads 64 tokens. Each long case runs in a process of its own, so that the peak of resident memory is its own.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from benchmark_models import Step, race, twin

from torch_rope import patch

VOCABULARY, WIDTH, HEADS, DECODER_TOKENS = 1000, 512, 8, 64
MODELS = {
    "T5": (transformers.T5ForConditionalGeneration, {"decoder_start_token_id": 0, "dropout_rate": 0.0}),
    "BLOOM": (transformers.BloomForCausalLM, {}),
    "MPT": (transformers.MptForCausalLM, {"max_seq_len": 8192}),
}


def build(name: str) -> Any:
    model_class, settings = MODELS[name]
    config = model_class.config_class(vocab_size=VOCABULARY, **settings)
    config.update({"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2})
    config.num_decoder_layers = 2
    torch.manual_seed(0)
    return model_class(config).eval()


def _arguments(model: Any, length: int) -> dict[str, Any]:
    tokens = torch.randint(3, VOCABULARY, (1, length))
    labels = tokens[:, :DECODER_TOKENS] if model.config.is_encoder_decoder else tokens
    return {"input_ids": tokens, "labels": labels, "use_cache": False}


def forward(model: Any, length: int) -> Step:
    arguments = _arguments(model, length)
    return torch.no_grad()(lambda: model(**arguments))


def training(model: Any, length: int) -> Step:
    arguments = _arguments(model.train(), length)
    return lambda: model(**arguments).loss.backward()


def generation(model: Any, length: int) -> Step:
    tokens = _arguments(model, length)["input_ids"]
    return lambda: model.generate(tokens, min_new_tokens=16, max_new_tokens=16, use_cache=True)


WORKS = {"forward": forward, "training": training}


def alone(name: str, work: str, length: int, is_patched: bool) -> tuple[float, float]:
    """The best of the runs that start within a second, and the megabytes that they add to the peak."""
    model = build(name)
    if is_patched:
        patch(model)
    WORKS[work](model, 256)()  # starts the threads, and allocates the gradients
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # the peak starts again from the present size
    step, before = WORKS[work](model, length), _peak_megabytes()
    times: list[float] = []
    while sum(times) < 1:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times), _peak_megabytes() - before


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def short_cases(name: str) -> list[str]:
    stock = build(name)
    patch(ours := twin(stock))
    rows = []
    for work in (forward, generation):
        theirs, mine, ratio = race(work(stock, 32), work(ours, 32), 2.0)
        rows.append(f"| {name} | {work.__name__} | {theirs:.1f} | {mine:.1f} | {ratio:.3f} |")
    return rows


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def long_cases(name: str, work: str, lengths: list[int], most_megabytes: float) -> None:
    per_pair = 0.0  # megabytes that stock code took for each pair of tokens
    for length in sorted(lengths):
        seconds, peak = in_a_process(alone, name, work, length, True)
        if (expected := per_pair * length**2) > most_megabytes:
            cells = f"skipped | {seconds:.2f} | | about {round(expected, -3):,.0f}"
        else:
            stock_seconds, stock_peak = in_a_process(alone, name, work, length, False)
            per_pair = stock_peak / length**2
            cells = (
                f"{stock_seconds:.2f} | {seconds:.2f} | {stock_seconds / seconds:.1f}x | {stock_peak:,.0f}"
            )
        print(f"| {name} | {work} | {length:,} | {cells} | {peak:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048, 4096, 8192])
    parser.add_argument("--work", choices=list(WORKS), nargs="+", default=list(WORKS))
    parser.add_argument("--gigabytes", type=float, default=10, help="skip stock cases that would take more")
    options = parser.parse_args()
    print(f"float32, {torch.get_num_threads()} threads\n")
    print("| Model | Work | Tokens | Stock, s | Patched, s | Speed-up | Stock, MB | Patched, MB |")
    print("|---" * 8 + "|", flush=True)
    for work in options.work:
        for name in options.models:
            long_cases(name, work, options.lengths, 1000 * options.gigabytes)
    print(
        "\n| Model | From 32 tokens | Stock, ms | Patched, ms | Patched / stock |\n" + "|---" * 5 + "|",
        flush=True,
    )
    for name in options.models:
        print("\n".join(in_a_process(short_cases, name)), flush=True)


if __name__ == "__main__":
    main()
