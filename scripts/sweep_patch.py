"""Patch a small random model of every rotary causal LM type in transformers, and compare the logits.

python scripts/sweep_patch.py                 # all types
python scripts/sweep_patch.py llama gpt_oss   # some
"""

import argparse
import inspect
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "integrations"))

from families import TOLERANCE, compare, small_model


def rotary_types() -> list[str]:
    """The causal LM types whose modelling file has a rotary class or function."""
    found = []
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        source = inspect.getsource(sys.modules[getattr(transformers, name).__module__])
        if re.search(r"class \w*Rotary|def apply_rotary", source):
            found.append(model_type)
    return found


def verdict(model_type: str) -> tuple[str, str]:
    try:
        model = small_model(model_type)
        model(input_ids=torch.arange(3, 9)[None], use_cache=False)
    except Exception as error:  # each config class fails in its own way
        return "not built", " ".join(str(error).split())[:100]
    try:
        outcome = compare(model)
    except ValueError as error:
        return "refused", str(error)
    detail = f"error {outcome.error:.0e}, {outcome.kernel_calls} kernel calls"
    detail += "".join(f"; left a module: {reason}" for reason in set(outcome.report.left.values()))
    if not (outcome.error < TOLERANCE and outcome.restored):
        return "CHANGED", detail
    return "patched" if outcome.kernel_calls else "kernel unused", detail


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", help="model types; the default is all")
    model_types = parser.parse_args().types or rotary_types()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for model_type in model_types:
        result, detail = verdict(model_type)
        counts[result] += 1
        print(f"{model_type:28}{result:15}{detail}", flush=True)
    print(
        f"transformers {transformers.__version__}:",
        ", ".join(f"{n} {result}" for result, n in counts.items()),
    )
    sys.exit(counts["CHANGED"] > 0)


if __name__ == "__main__":
    main()
