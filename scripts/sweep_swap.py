"""Swap a small random model of every text type in transformers to each kind, and check what it then does.

python scripts/sweep_swap.py                       # all types
python scripts/sweep_swap.py opt t5 --kinds t5     # some
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "integrations"))

from swap_checks import KINDS, TEXT_TYPES, faults, logits, text_model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", help="model types; the default is all")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in options.kinds}
    for model_type in options.types or TEXT_TYPES:
        try:
            logits(model := text_model(model_type))
        except Exception as error:  # each config class fails in its own way
            print(f"{model_type:26}not built: {' '.join(str(error).split())[:100]}", flush=True)
            continue
        try:
            found = faults(model, options.kinds)
        except Exception as error:
            found = dict.fromkeys(options.kinds, repr(error)[:300])
        results: dict[str, list[str]] = {}
        for kind, fault in found.items():
            verdict = "swapped" if fault is None else "refused" if isinstance(fault, ValueError) else "WRONG"
            counts[kind][verdict] += 1
            reason = "" if fault is None else f": {str(fault).rpartition('cannot be swapped: ')[2]}"
            results.setdefault(verdict + " ".join(reason.split())[:300], []).append(kind)
        for result, kinds in results.items():
            print(f"{model_type:26}{'all' if len(results) == 1 else ', '.join(kinds)} {result}", flush=True)
    print(f"transformers {transformers.__version__}")
    for kind, count in counts.items():
        print(f"{kind:12}", ", ".join(f"{n} {verdict}" for verdict, n in count.most_common()))
    sys.exit(any(count["WRONG"] for count in counts.values()))


if __name__ == "__main__":
    main()
