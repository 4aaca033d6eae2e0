"""Measure what is left of a model after `swap(model, "rotary")`, without and with `fit=`.

    python scripts/measure_swap.py distilgpt2
    python scripts/measure_swap.py minilm
    python scripts/measure_swap.py dinov2

Text models are fitted on Python's language reference, and judged on Python's licence and torch's README.
DINOv2 is fitted on crops of some photographs that come with scikit-image, and judged on crops of others.
"""

import argparse
import copy
import importlib.metadata
import importlib.util
import math
import re
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from torch_rope import swap

FITTED_PHOTOS = ("astronaut.png", "coffee.png", "motorcycle_left.png", "grass.png", "brick.png", "coins.png")
JUDGED_PHOTOS = ("chelsea.png", "rocket.jpg", "camera.png")


def paragraphs(text: str) -> list[str]:
    """Each one once, with single spaces."""
    return list(dict.fromkeys(" ".join(each.split()) for each in text.split("\n\n") if each.strip()))


def reference() -> list[str]:
    return paragraphs("\n\n".join(topics.values()))


def judged_texts() -> dict[str, list[str]]:
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text("utf-8")
    readme = str(importlib.metadata.metadata("torch").json["description"])
    prose = [each for each in paragraphs(readme) if not re.search(r"http|```|\]\(|\|", each)]
    return {"licence": paragraphs(licence), "README": prose}


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{label} took {time.process_time() - start:.0f} s of CPU time")


def variants(stock: nn.Module, batches: list[Any]) -> Iterator[tuple[str, nn.Module]]:
    model = copy.deepcopy(stock)
    swap(model, "rotary")
    yield "bare swap", model
    model = copy.deepcopy(stock)
    with timed("swap with fit="):
        print(swap(model, "rotary", fit=batches))
    yield "fit=", model


def fine_tune(model: nn.Module, batches: list[Tensor]) -> None:
    """Every weight, on the next token's loss, in one pass."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-4, len(batches), pct_start=0.1, anneal_strategy="linear"
    )
    with torch.enable_grad():
        for batch in batches:
            model(batch, labels=batch, use_cache=False).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def distilgpt2(count: int) -> None:
    name = "distilbert/distilgpt2"
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def tokens(parts: list[str], length: int) -> Tensor:
        return torch.tensor(tokenizer("\n".join(parts), verbose=False).input_ids[:length])

    rows = tokens(reference(), count * 256).view(count, 1, 256)
    batches = list(rows[torch.randperm(count)])
    texts = {title: tokens(parts, 2048) for title, parts in judged_texts().items()}

    def show(label: str, model: nn.Module) -> None:
        for window in (256, 1024):
            losses = {
                title: float(
                    torch.stack([model(row, labels=row).loss for row in text.view(-1, 1, window)]).mean()
                )
                for title, text in texts.items()
            }
            mean = sum(losses.values()) / len(losses)
            each = ", ".join(f"{title} {loss:.3f}" for title, loss in losses.items())
            print(f"{label}, {window} tokens: perplexity {math.exp(mean):,.1f}, loss {mean:.3f} ({each})")

    show("stock", stock)
    for label, model in variants(stock, batches):
        show(label, model)
        if label == "bare swap":
            with timed("plain fine-tuning"):
                fine_tune(model, batches)
            show("plain fine-tuning", model)


def show_agreement(
    stock: nn.Module, batches: list[Any], features: Callable[[nn.Module], dict[str, Tensor]]
) -> None:
    """Unrelated inputs have a cosine above zero too, so it also counts the nearest neighbours that stay."""

    def nearest(x: Tensor) -> Tensor:
        x = nn.functional.normalize(x, dim=-1)
        return (x @ x.T).fill_diagonal_(-1).argmax(-1)

    expected = features(stock)
    for label, model in variants(stock, batches):
        for title, actual in features(model).items():
            cosine = torch.cosine_similarity(actual, expected[title], dim=-1).mean()
            same = (nearest(actual) == nearest(expected[title])).float().mean()
            print(
                f"{label}, {len(actual)} {title}: mean cosine {cosine:.3f}, same nearest neighbour {same:.0%}"
            )


def minilm(count: int) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    stock, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def batched(parts: list[str], size: int, length: int) -> list[Any]:
        parts = [each for each in parts if len(each) > 80]
        options = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
        return [tokenizer(parts[start : start + size], **options) for start in range(0, len(parts), size)]

    judged = batched([each for parts in judged_texts().values() for each in parts], 1, 256)

    def embeddings(model: nn.Module) -> dict[str, Tensor]:
        return {"paragraphs": torch.cat([model(**each).last_hidden_state.mean(1) for each in judged])}

    show_agreement(stock, batched(reference(), 4, 64)[:count], embeddings)


def crops(names: tuple[str, ...], count: int, size: int = 112) -> Tensor:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise SystemExit("The photographs come with scikit-image: pip install scikit-image")
    photos = [Image.open(Path(package.origin).parent / "data" / name).convert("RGB") for name in names]
    images = []
    for index, (zoom, x, y) in enumerate(torch.rand(count, 3).tolist()):
        photo = photos[index % len(photos)]
        side = min(photo.size) * (0.25 + 0.75 * zoom)
        left, top = x * (photo.width - side), y * (photo.height - side)
        images.append(numpy.array(photo.resize((size, size), box=(left, top, left + side, top + side))))
    pixels = torch.from_numpy(numpy.stack(images)) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).movedim(
        -1, 1
    )


def dinov2(count: int) -> None:
    stock, judged = AutoModel.from_pretrained("facebook/dinov2-small"), crops(JUDGED_PHOTOS, 48)

    def features(model: nn.Module) -> dict[str, Tensor]:
        states = model(judged).last_hidden_state
        return {"class tokens": states[:, 0], "patches": states[:, 1:].flatten(0, 1)}

    show_agreement(stock, list(crops(FITTED_PHOTOS, 4 * count).split(4)), features)


def main() -> None:
    models = {each.__name__: each for each in (distilgpt2, minilm, dinov2)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=models)
    parser.add_argument(
        "--batches", type=int, default=100, help="how many to fit on, of about 256 tokens each"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        models[options.model](options.batches)


if __name__ == "__main__":
    main()
