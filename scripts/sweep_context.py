"""Extend a small random model of every rotary causal LM type in transformers, and check what it then does.

python scripts/sweep_context.py                 # all types
python scripts/sweep_context.py llama gpt_oss   # some
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "integrations")]

from context_checks import TOKENS, faults, short_model  # noqa: E402
from sweep_patch import rotary_types  # noqa: E402


def verdict(model_type: str) -> tuple[str, str]:
    try:
        model = short_model(model_type)
        with torch.no_grad():
            model(input_ids=TOKENS, use_cache=False)
    except Exception as error:  # each config class fails in its own way
        return "not built", str(error)[:100]
    try:
        found = faults(model)
    except Exception as error:
        return "WRONG", repr(error)[:300]
    if isinstance(found, ValueError):
        return "refused", str(found)
    return ("WRONG", "; ".join(found)) if found else ("extended", "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", help="model types; the default is all")
    model_types = parser.parse_args().types or rotary_types()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for model_type in model_types:
        result, detail = verdict(model_type)
        counts[result] += 1
        print(f"{model_type:28}{result:11}{' '.join(detail.split())}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {name}" for name, n in counts.items()))
    sys.exit(counts["WRONG"] > 0)


if __name__ == "__main__":
    main()
