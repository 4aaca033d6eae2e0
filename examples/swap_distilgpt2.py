"""Give distilgpt2 a rotary encoding and keep what it can do. Then save it, load it and pass its old limit.

    python examples/swap_distilgpt2.py

The text is the language reference that comes with Python. It needs torch-rope's `all` extra, and several
minutes on a CPU.
"""

import argparse
import math
import tempfile
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torch_rope

NAME = "distilbert/distilgpt2"
WINDOW, HELD_OUT = 256, 2048


@torch.no_grad()
def perplexity(model: PreTrainedModel, tokens: Tensor, window: int = WINDOW) -> float:
    losses = [model(row, labels=row).loss for row in tokens.view(-1, 1, window)]
    return math.exp(torch.stack(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--batches", type=int, default=100, help=f"how many to fit on, of {WINDOW} tokens each"
    )
    options = parser.parse_args()

    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    # Topics repeat each other's paragraphs, which would leak the held-out text into the batches.
    paragraphs = dict.fromkeys(" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
    held_out, batches = tokens[:HELD_OUT], tokens[None, HELD_OUT:].split(WINDOW, dim=1)[: options.batches]
    print(f"perplexity before: {perplexity(model, held_out):,.1f}")

    print(torch_rope.swap(model, "rotary", fit=batches))
    print(f"perplexity after: {perplexity(model, held_out):,.1f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = torch_rope.load_pretrained(folder)
        print(f"perplexity after saving and loading: {perplexity(model, held_out):,.1f}")
        print(
            f"perplexity in one window of {HELD_OUT:,} tokens: {perplexity(model, held_out, HELD_OUT):,.1f}"
        )


if __name__ == "__main__":
    main()
