"""Give distilgpt2 a rotary encoding, fine-tune it on the CPU, save it, load it and pass its old limit.

    python examples/swap_distilgpt2.py

The text is the language reference that comes with Python. It needs torch-rope's `all` extra.
"""

import argparse
import math
import tempfile
from pydoc_data.topics import topics

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torch_rope

NAME = "distilbert/distilgpt2"
WINDOW, BATCH, HELD_OUT = 256, 2, 4096


@torch.no_grad()
def perplexity(model: PreTrainedModel, tokens: Tensor, window: int = WINDOW) -> float:
    losses = [model(row[None], labels=row[None]).loss for row in tokens.view(-1, window)]
    return math.exp(torch.stack(losses).mean())


def fine_tune(model: PreTrainedModel, tokens: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-4, steps, pct_start=0.1, anneal_strategy="linear"
    )
    windows = tokens.unfold(0, WINDOW, 1)
    for _ in (progress := trange(steps, desc="fine-tuning")):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--keep-table", action="store_true", help="train the stock model alike, to compare")
    options = parser.parse_args()
    torch.manual_seed(0)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    # Topics repeat each other's paragraphs, which would leak the held-out text into training.
    paragraphs = dict.fromkeys(" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
    held_out, training = tokens[:HELD_OUT], tokens[HELD_OUT:]
    print(f"perplexity before: {perplexity(model, held_out):,.1f}")

    if not options.keep_table:
        print(torch_rope.swap(model, "rotary"))
        print(f"perplexity right after the swap: {perplexity(model, held_out):,.1f}")
    fine_tune(model, training, options.steps)
    print(f"perplexity after {options.steps} steps: {perplexity(model, held_out):,.1f}")

    if not options.keep_table:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = torch_rope.load_pretrained(folder)
            print(f"perplexity after saving and loading: {perplexity(model, held_out):,.1f}")
            print(f"perplexity in windows of 2,048 tokens: {perplexity(model, held_out, 2048):,.1f}")


if __name__ == "__main__":
    main()
