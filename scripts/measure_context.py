"""Measure `extend_context`: the loss on the same final tokens, at the trained length and at a multiple of it.

    python scripts/measure_context.py --factor 4
    python scripts/measure_context.py --model HuggingFaceTB/SmolLM2-135M-Instruct --factor 2 --texts book.txt

The default texts come with Python: two parts of its language reference, and two modules' source.
"""

import argparse
import importlib
import inspect
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_rope import extend_context
from torch_rope.integrations.context import METHODS
from torch_rope.integrations.perplexity import final_token_loss

REFERENCE_PARTS = {"data-model": ("types", "specialnames"), "statements": ("compound", "import", "execmodel")}
MODULES = ("argparse", "tarfile")


def read_text(name: str) -> str:
    if name in REFERENCE_PARTS:
        return "\n".join(topics[topic] for topic in REFERENCE_PARTS[name])
    if name in MODULES:
        return inspect.getsource(importlib.import_module(name))
    return Path(name).read_text(encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--factor", type=int, default=4)
    parser.add_argument("--methods", nargs="+", choices=["none", *METHODS], default=["none", *METHODS])
    parser.add_argument(
        "--texts", nargs="+", default=[*REFERENCE_PARTS, *MODULES], help="these names, or files"
    )
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    trained = model.config.max_position_embeddings
    length = options.factor * trained
    texts = [
        torch.tensor(tokenizer(read_text(name), verbose=False).input_ids[:length]) for name in options.texts
    ]

    def print_row(label: str, context: int) -> None:
        losses = [final_token_loss(model, tokens, context) for tokens in texts]
        cells = " | ".join(f"{loss:.3f}" for loss in (*losses, statistics.mean(losses)))
        print(f"| {label} | {context:,} | {cells} |", flush=True)

    print(f"| Method | Context | {' | '.join(options.texts)} | Mean |\n|{'---|' * (len(texts) + 3)}")
    print_row("stock", trained)
    for method in options.methods:
        if method == "none":
            extend_context(model, trained)  # takes off any earlier method
        else:
            extend_context(model, length, method=method)
        print_row(method, length)


if __name__ == "__main__":
    main()
