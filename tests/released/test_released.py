"""What users stored with a release opens with the same outputs, and the examples of its docs still run."""

import json
import re
from pathlib import Path

import pytest
import torch
from make_fixtures import modules

import torch_rope as tr

RELEASE = Path(__file__).parent / "0.2.0"
MODELS = sorted(path.name for path in (RELEASE / "models").iterdir() if path.is_dir())
MODULES = list(modules())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.fixture
def stored():
    return torch.load(RELEASE / "modules.pt", weights_only=False)


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_pickled_modules_and_caches(name, stored):
    entry = stored[name]
    assert_same(entry["module"](*entry["inputs"]), entry["output"])
    if "cache" in entry:
        assert entry["cache"].length == 5
        assert_same(entry["module"](entry["inputs"][0][:, 5:], cache=entry["cache"]), entry["step"])


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_state_dicts(name, stored):
    module, entry = modules()[name][0].eval(), stored[name]
    module.load_state_dict(entry["state"])
    assert_same(module(*entry["inputs"]), entry["output"])


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_changed_models(name, pickled, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = RELEASE / "models" / name
    saved_with = json.loads((folder / "config.json").read_bytes())["transformers_version"]
    if pickled and transformers.__version__ != saved_with:
        pytest.skip(f"a pickle holds the inner classes of transformers {saved_with}")
    model = torch.load(folder / "pickled.pt", weights_only=False) if pickled else tr.load_pretrained(folder)
    inputs, expected = torch.load(RELEASE / "models" / "outputs.pt")[name]
    assert_same(model(inputs)[0], expected)
    model.save_pretrained(tmp_path)
    assert_same(tr.load_pretrained(tmp_path)(inputs)[0], expected)


@pytest.mark.parametrize("page", sorted(path.name for path in (RELEASE / "examples").iterdir()))
def test_examples_still_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"(?m)^```.*", "", (RELEASE / "examples" / page).read_text("utf-8"))
    exec(compile(code, page, "exec"), {"__name__": __name__})
