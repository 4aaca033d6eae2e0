"""Resizing a learned grid, against the filters' definitions and the models that resize their own."""

import pytest
import torch

from torch_rope import LearnedGridEmbedding

GRIDS = [(5, 12), (20, 9)]


def tent(distance):
    return (1 - distance).clamp(min=0)


def keys_cubic(distance):
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, far) * (distance < 2)


def weights(kernel, old, new):
    centres = (torch.arange(new, dtype=torch.float64) + 0.5) * old / new - 0.5
    raw = kernel((torch.arange(old) - centres[:, None]).abs() / max(old / new, 1))
    return raw / raw.sum(1, keepdim=True)


def table(prefix_tokens=0):
    made = LearnedGridEmbedding((8, 8), 6, prefix_tokens=prefix_tokens).requires_grad_(False)
    made.weight.normal_()
    return made


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("mode", "kernel"), [("bilinear", tent), ("bicubic", keys_cubic)])
def test_antialiased_filters_follow_their_definitions(grid, mode, kernel):
    before = (made := table(prefix_tokens=1)).weight.double()
    rows, columns = (weights(kernel, 8, size) for size in grid)
    patches = torch.einsum("ia,jb,abd->ijd", rows, columns, before[1:].view(8, 8, -1)).flatten(0, 1)
    after = made.resize(grid, mode, antialias=True).weight.double()
    torch.testing.assert_close(after, torch.cat((before[:1], patches)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("grid", GRIDS)
def test_timm(grid):
    resample = pytest.importorskip("timm.layers", reason="timm is not installed").resample_abs_pos_embed
    expected = resample((made := table(prefix_tokens=1)).weight[None], list(grid))[0]
    torch.testing.assert_close(made.resize(grid, antialias=True).weight, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("grid", GRIDS)
def test_siglip2(grid):
    embeddings = pytest.importorskip("transformers.models.siglip2.modeling_siglip2").Siglip2VisionEmbeddings
    square = (made := table()).weight.view(8, 8, -1)
    expected = embeddings.resize_positional_embeddings(square, torch.tensor([grid]), grid[0] * grid[1])[0]
    resized = made.resize(grid, "bilinear", antialias=True).weight
    torch.testing.assert_close(resized, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("grid", "options"),
    [((4, 4), {"mode": "linear"}), ((4,), {"mode": "bicubic"}), ((2, 2, 2), {"antialias": True})],
)
def test_a_filter_that_does_not_fit_is_refused(grid, options):
    made = LearnedGridEmbedding(grid, 4)
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        made.resize([3] * len(grid), **options)
    assert made.grid == grid
