"""The position builders."""

import pytest
import torch

from torch_rope import positions


def test_packed_positions_with_empty_documents():
    bounds = torch.tensor([0, 0, 2, 2, 5, 5], dtype=torch.int32)
    for total in (None, 5):
        assert positions.packed_positions(bounds, total).tolist() == [0, 1, 0, 1, 2]


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_shards_cover_the_row_and_keep_each_position(zigzag, world_size):
    bounds, whole = [0, 12, 12, 36], torch.cat([torch.arange(12), torch.arange(24)])
    shards = [positions.shard_indices(bounds, rank, world_size, zigzag=zigzag) for rank in range(world_size)]
    assert sorted(torch.cat(shards).tolist()) == list(range(36))
    for rank, indices in enumerate(shards):
        assert torch.equal(positions.shard_positions(bounds, rank, world_size, zigzag=zigzag), whole[indices])
        if zigzag:  # causal attention's work grows with position, and every rank gets the same
            assert whole[indices].sum() * world_size == whole.sum()


@pytest.mark.parametrize("documents", [0, 1, 7, 20, 300])
def test_builders_agree_with_a_loop_for_few_and_many_documents(documents):
    lengths = torch.randint(4, (documents,)) * 6
    bounds = torch.cat((torch.zeros(1, dtype=torch.long), lengths.cumsum(0)))
    within = [position for length in lengths.tolist() for position in range(length)]
    piece = [6 * position // length for length in lengths.tolist() for position in range(length)]
    assert positions.packed_positions(bounds).tolist() == within
    for rank in range(3):
        mine = [index for index in range(len(within)) if piece[index] in (rank, 5 - rank)]
        assert positions.shard_indices(bounds, rank, 3, zigzag=True).tolist() == mine
        assert positions.shard_positions(bounds, rank, 3, zigzag=True).tolist() == [within[i] for i in mine]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16])
def test_a_mask_of_any_dtype_gives_whole_positions_and_stays_as_it_was(dtype):
    mask = (torch.arange(400) >= 2).to(dtype)
    given = mask.clone()
    torch.testing.assert_close(positions.positions_from_mask(given), (torch.arange(400) - 2).clamp(min=0))
    assert torch.equal(given, mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: positions.packed_positions([2, 3]), "must be 0, then the running total"),
        (lambda: positions.packed_positions([*range(50), 3, 60]), "must be 0, then the running total"),
        (lambda: positions.positions_from_mask(torch.tensor([[-1, 0, 1]])), "other than 0 and 1"),
        (lambda: positions.packed_positions([0.0, 3.0]), "int32 or int64"),
        (lambda: positions.positions_from_mask(torch.tensor([[1, 1, 2]])), "other than 0 and 1"),
        (
            lambda: positions.shard_indices([0, 4, 10], 0, 2, zigzag=True),
            "document of 6 tokens.*multiple of 4",
        ),
        (lambda: positions.shard_indices([0, 4], 2, 2), "rank=2"),
        (lambda: positions.grid_positions((3, 0)), "positive size"),
        (lambda: positions.multimodal_positions([(3,)]), r"\(height, width\)"),
        (lambda: positions.mrope_axes((1, 2, 3), "spatial_first"), "height equal to width"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def rope_index(family, segments, **extra):
    """What transformers gives for text, a 2 x 3 image and video, with patches merged 2 x 2."""
    transformers = pytest.importorskip("transformers", minversion="5.27")  # earlier ones round the seconds
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
    kinds = [
        [0] * s if isinstance(s, int) else [min(len(s) - 1, 2)] * torch.Size(s[:3]).numel() for s in segments
    ]
    kinds = torch.tensor([[kind for run in kinds for kind in run]])
    grids = {"image_grid_thw": torch.tensor([[1, 4, 6]]), "video_grid_thw": torch.tensor([[2, 6, 8]])}
    return model.get_rope_index(torch.zeros_like(kinds), mm_token_type_ids=kinds, **grids, **extra)[0]


@pytest.mark.parametrize(
    ("family", "segments", "extra"),
    [
        ("qwen2_vl", [3, (2, 3), 2, (2, 3, 4), 4], {}),
        ("qwen2_5_vl", [3, (2, 3), 2, (2, 3, 4, 2), 4], {"second_per_grid_ts": torch.tensor([0.5])}),
        ("qwen3_vl", [3, (2, 3), 2, (1, 3, 4), 5, (1, 3, 4), 4], {}),  # a timestamp comes before each frame
    ],
)
def test_multimodal_positions_match_qwen(family, segments, extra):
    assert torch.equal(positions.multimodal_positions(segments), rope_index(family, segments, **extra))
