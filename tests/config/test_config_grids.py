"""Image and video models, against float64 formulas and against the models' own code."""

import math
import re

import pytest
import torch

from torch_rope import LearnedGridEmbedding, RotaryEmbedding, from_config
from torch_rope.config import describe
from torch_rope.positions import grid_positions

ROTATING_COG = {"use_rotary_positional_embeddings": True}
# Each class's settings, its channels for each axis, and its theta.
DIFFUSERS = {
    "FluxTransformer2DModel": ({}, (16, 56, 56), 1e4),
    "QwenImageTransformer2DModel": ({}, (16, 56, 56), 1e4),
    "HunyuanVideoTransformer3DModel": ({}, (16, 56, 56), 256),
    "WanTransformer3DModel": ({}, (44, 42, 42), 1e4),
    "CogVideoXTransformer3DModel": (ROTATING_COG, (16, 24, 24), 1e4),
    "ZImageTransformer2DModel": ({}, (32, 48, 48), 256),
}
TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}


def assert_close(found, expected):
    error = (found - expected).abs().max().item()
    print(f"largest error {error:.1e}")
    assert found.shape == expected.shape and error < 1e-5


def series(theta, width):
    return theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)


def assert_follows_formula(rope, frequencies_by_axis, interleaved):
    positions = torch.randint(-300, 300, (len(frequencies_by_axis), 1, 9))
    angles = torch.cat(
        [at[0, :, None] * each for at, each in zip(positions, frequencies_by_axis, strict=True)], -1
    )
    x = torch.randn(1, 2, 9, 2 * angles.shape[-1])
    side = -1 if interleaved else -2
    parts = x.double().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(side)
    turned = torch.complex(*parts) * torch.exp(1j * angles)
    assert_close(rope.rotate(x, positions), torch.stack((turned.real, turned.imag), side).flatten(-2))


@pytest.mark.parametrize("name", DIFFUSERS)
def test_diffusers_formulas(name):
    settings, widths, theta = DIFFUSERS[name]
    rope = from_config({"_class_name": name, **settings})
    assert_follows_formula(rope, [series(theta, width) for width in widths], interleaved=True)


@pytest.mark.parametrize(
    ("config", "frequencies"),
    [
        ({"model_type": "dinov3_vit"}, [series(100, 32)] * 2),
        ({"model_type": "mistral3", "vision_config": {"rope_theta": 50}}, series(50, 64).view(-1, 2).T),
        ({"model_type": "qwen2_vl", "rope_theta": 1e6, "vision_config": {"depth": 2}}, [series(1e4, 40)] * 2),
        ("qwen2.5-vl-7b", [series(1e4, 40)] * 2),
    ],
)
def test_tower_formulas(config, frequencies):
    assert_follows_formula(from_config(config, stack="vision"), frequencies, interleaved=False)


def hollow(name, **settings):
    """The model with no weights, and our encoding for the config that it would save."""
    diffusers = pytest.importorskip("diffusers", reason="diffusers is not installed")
    with pytest.importorskip("accelerate", reason="accelerate is not installed").init_empty_weights():
        model = getattr(diffusers, name)(**settings)
    return model, from_config({**model.config, "_class_name": name})


def assert_rotates_by(rope, positions, tables):
    """`tables` is what the model hands to its attention: complex turns, or cos and sin for each channel."""
    from diffusers.models.embeddings import apply_rotary_emb

    x = torch.randn(1, 2, positions.shape[-1], rope.head_dim)
    if isinstance(tables, torch.Tensor):
        expected = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * tables).flatten(-2)
    else:
        expected = apply_rotary_emb(x, [table.reshape(-1, rope.head_dim) for table in tables])
    assert_close(rope.rotate(x, positions), expected)


def test_flux():
    model, rope = hollow(
        "FluxTransformer2DModel", num_layers=1, num_single_layers=1, axes_dims_rope=(32, 48, 48)
    )
    positions = grid_positions((1, 32, 24), prefix_tokens=5)
    assert_rotates_by(rope, positions, model.pos_embed(positions[:, 0].T))


def test_qwen_image():
    model, rope = hollow("QwenImageTransformer2DModel", num_layers=1)
    image, text = model.pos_embed([(1, 31, 24)], device="cpu", max_txt_seq_len=7)
    centred = grid_positions((1, 31, 24)) - torch.tensor([0, (31 + 1) // 2, (24 + 1) // 2])[:, None, None]
    assert_rotates_by(rope, centred, image)
    assert_rotates_by(rope, (31 // 2 + torch.arange(7)).expand(3, 1, -1), text)


@pytest.mark.parametrize("name", ["HunyuanVideoTransformer3DModel", "WanTransformer3DModel"])
def test_hunyuan_video_and_wan(name):
    model, rope = hollow(name, num_layers=1)
    assert_rotates_by(rope, grid_positions((3, 16, 24)), model.rope(torch.zeros(1, 1, 3, 32, 48)))


@pytest.mark.parametrize("patch_size_t", [None, 2])
def test_cogvideox(patch_size_t):
    model, rope = hollow(
        "CogVideoXTransformer3DModel", num_layers=1, patch_size_t=patch_size_t, **ROTATING_COG
    )
    from diffusers import CogVideoXPipeline

    pipeline = type("Pipeline", (), {"transformer": model, "vae_scale_factor_spatial": 8})
    tables = CogVideoXPipeline._prepare_rotary_positional_embeddings(pipeline, 480, 720, 4, "cpu")
    assert_rotates_by(rope, grid_positions((4 // (patch_size_t or 1), 30, 45)), tables)


def test_z_image():
    model, rope = hollow("ZImageTransformer2DModel", n_layers=1)
    image_ids = model.patchify_and_embed([torch.zeros(16, 1, 64, 48)], [torch.zeros(20, 4)], 2, 1)[3][0]
    positions = grid_positions((1, 32, 24)) + torch.tensor([32 + 1, 0, 0])[:, None, None]
    assert_rotates_by(rope, positions, model.rope_embedder(image_ids))


def tower(model_type, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **TINY, **settings)
    return transformers.AutoModel.from_config(config).eval().requires_grad_(False)


@pytest.mark.parametrize("family", ["dinov3_vit", "eomt_dinov3"])
def test_dinov3(family):
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = pytest.importorskip("transformers").AutoConfig.for_model(family, **TINY, rope_theta=70.0)
    [rotary] = (
        kind(config).eval()
        for name, kind in vars(code).items()
        if re.search("Rope|Rotary", name) and "Emb" in name
    )
    q, k = torch.randn(2, 1, 2, 3 + 14 * 20, 16)
    expected = code.apply_rotary_pos_emb(q, k, *rotary(torch.zeros(1, 3, 14 * 16, 20 * 16)))
    centres = (grid_positions((14, 20)).double() + 0.5) / torch.tensor([14, 20])[:, None, None]
    positions = torch.nn.functional.pad((centres * 2 - 1) * 2 * math.pi, (3, 0))
    assert_close(torch.stack(from_config(config)(q, k, positions)), torch.stack(expected))


@pytest.mark.parametrize(("family", "merge"), [("pixtral", 1), ("qwen2_vl", 2)])
def test_pixtral_and_qwen2_vl(family, merge):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    positions = grid_positions((16, 24)).view(2, 1, 16 // merge, merge, -1, merge).transpose(3, 4).flatten(2)
    config = transformers.PixtralVisionConfig() if family == "pixtral" else transformers.Qwen2VLConfig()
    rope = from_config(config, stack="vision")
    q = torch.randn(16 * 24, 2, rope.head_dim)
    if family == "pixtral":
        tables = code.PixtralVisionRotaryEmbedding(config)(q, positions[:, 0].T)
        expected, _ = code.apply_rotary_pos_emb(q, q, *tables, unsqueeze_dim=1)
    else:
        ids = code.get_vision_position_ids(torch.tensor([[1, 16, 24]]), merge)
        tables = code.Qwen2VLVisionRotaryEmbedding(config.vision_config)(q, ids)
        expected, _ = code.apply_rotary_pos_emb_vision(q, q, *tables)
    assert_close(rope.rotate(q[None], positions, seq_dim=1)[0], expected)


@pytest.mark.parametrize(
    ("model_type", "antialias"),
    [
        ("vit", False),
        ("dinov2", False),
        ("dinov2_with_registers", True),
        ("clip_vision_model", False),
        ("siglip_vision_model", False),
    ],
)
def test_learned_tables_load_and_resize(model_type, antialias):
    model = tower(model_type, image_size=32, patch_size=4)
    embeddings = next(part for part in model.modules() if hasattr(part, "interpolate_pos_encoding"))
    [weight] = (value.normal_() for name, value in embeddings.named_parameters() if "position" in name)
    table = from_config(model.config)
    table.load_state_dict({"weight": weight.flatten(0, -2)})
    x = torch.zeros(1, table.prefix_tokens + 5 * 12, 32)
    expected = embeddings.interpolate_pos_encoding(x, 5 * 4, 12 * 4)
    assert_close(table.resize((5, 12), antialias=antialias)(x), expected)


@pytest.mark.parametrize(
    ("config", "grid", "prefix_tokens"),
    [
        ({"model_type": "clip", "vision_config": {"patch_size": 16}}, (14, 14), 1),
        ({"model_type": "llava", "vision_config": {"image_size": 336, "patch_size": 14}}, (24, 24), 1),
        ({"model_type": "gemma3", "vision_config": {"image_size": 384, "patch_size": 14}}, (27, 27), 0),
        ({"model_type": "siglip2", "vision_config": {"hidden_size": 8}}, (16, 16), 0),
        ({"model_type": "vit", "image_size": [64, 96]}, (4, 6), 1),
    ],
)
def test_table_shapes(config, grid, prefix_tokens):
    table = from_config(config, stack="vision")
    assert isinstance(table, LearnedGridEmbedding) and (table.grid, table.prefix_tokens) == (
        grid,
        prefix_tokens,
    )


def test_the_language_models_record_does_not_reach_its_tower():
    record = {"version": 1, "encoding": {"kind": "rotary", "head_dim": 8}}
    config = {"model_type": "llava", "torch_rope": record, "text_config": TINY, "vision_config": TINY}
    assert [describe(config, stack=stack).kind for stack in ("text", "vision")] == ["rotary", "learned_grid"]


def test_a_theta_override_reaches_every_axis():
    rope = RotaryEmbedding.from_config({"_class_name": "FluxTransformer2DModel"}, theta=7.0)
    assert_follows_formula(rope, [series(7, width) for width in (16, 56, 56)], interleaved=True)


@pytest.mark.parametrize(
    ("config", "stack", "cause"),
    [
        ("qwen3-8b", "vision", "no such tower"),
        ("qwen3-8b", "pictures", "stack='pictures' must be"),
        ({"model_type": "vit"}, "text", "no such tower"),
        ({"model_type": "clip", "text_config": TINY}, "audio", "no such tower"),
        ({"model_type": "llava", "text_config": TINY}, "vision", "no vision_config"),
        ({"model_type": "new_vl", "vision_config": TINY | {"rope_theta": 9}}, "vision", "not a known vision"),
        ({"model_type": "pixtral", "rope_scaling": {"type": "linear", "factor": 2}}, "vision", "no scaling"),
        ({"model_type": "vit", "image_size": 8}, "vision", "image_size=8"),
        ({"model_type": "dinov2", "use_rope": True}, "vision", "use_rope=True"),
        ({"_class_name": "CogVideoXTransformer3DModel"}, "encoder", "sinusoidal"),
        (
            {"_class_name": "FluxTransformer2DModel", "axes_dims_rope": [16, 16]},
            "encoder",
            "add up to the 128",
        ),
        ({"_class_name": "LTXVideoTransformer3DModel"}, "encoder", "diffusers"),
    ],
)
def test_refusals(config, stack, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config, stack=stack)
