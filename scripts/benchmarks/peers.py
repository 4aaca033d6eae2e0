"""Other implementations of the rotation, as calls of (q, k). Each gets its cos and sin ready-made."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from torch_rope import RotaryEmbedding

Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def transformers(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> Rotate:
    apply, (cos, sin) = _stock_function(rope), _doubled_rows(rope, positions, dtype)
    return lambda q, k: apply(q, k, cos, sin)


def transformers_from_positions(rope: RotaryEmbedding, positions: Tensor) -> Rotate:
    """The one peer that starts from positions, as ours does."""
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(rope_parameters={"rope_type": "default", "rope_theta": rope.theta})
    apply, make_rows = _stock_function(rope), llama.LlamaRotaryEmbedding(config).to(positions.device)
    return lambda q, k: apply(q, k, *make_rows(q, positions))


def _stock_function(rope: RotaryEmbedding) -> Callable[..., tuple[Tensor, Tensor]]:
    """Llama's for split halves, and GLM's for adjacent pairs."""
    from transformers.models.glm import modeling_glm
    from transformers.models.llama import modeling_llama

    return (modeling_glm if rope.interleaved else modeling_llama).apply_rotary_pos_emb


def complex_multiply(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> Rotate:
    """Adjacent pairs viewed as complex numbers, as Meta's Llama does it."""
    turns = torch.complex(*rope.cos_sin(positions))[:, None]

    def rotate(x: Tensor) -> Tensor:
        return (
            torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns)
            .flatten(-2)
            .to(dtype)
        )

    return lambda q, k: (rotate(q), rotate(k))


def rotary_embedding_torch(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> Rotate:
    from rotary_embedding_torch import apply_rotary_emb

    angles = (
        (positions[0, :, None] * rope.frequencies().to(positions.device)).float().repeat_interleave(2, -1)
    )
    return lambda q, k: (apply_rotary_emb(angles, q), apply_rotary_emb(angles, k))


def onnx_runtime(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> Rotate:
    """The RotaryEmbedding operator on q and k in one session. The NumPy views are made once."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rows = rope.cos_sin(torch.arange(int(positions.max()) + 1))
    tables = [
        numpy_helper.from_array(row.numpy(), name) for row, name in zip(rows, ("cos", "sin"), strict=True)
    ]
    feeds = {"ids": positions.numpy()}
    sessions = []

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if not sessions:
            nodes = []
            for name, x in (("q", q), ("k", k)):
                feeds[name] = x.transpose(1, 2).flatten(2).numpy()
                options = {"interleaved": int(rope.interleaved), "num_heads": x.shape[1]}
                nodes.append(
                    helper.make_node(
                        "RotaryEmbedding", [name, "cos", "sin", "ids"], [f"{name}_out"], **options
                    )
                )
            inputs = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                for name, value in feeds.items()
            ]
            outputs = [helper.make_tensor_value_info(f"{name}_out", TensorProto.FLOAT, None) for name in "qk"]
            graph = helper.make_graph(nodes, "rope", inputs, outputs, tables)
            model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = torch.get_num_threads()
            settings.add_session_config_entry(
                "session.force_spinning_stop", "1"
            )  # or it slows the next contender
            sessions.append(onnxruntime.InferenceSession(model.SerializeToString(), settings))
        return sessions[0].run(None, feeds)

    return rotate


def liger(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> Rotate:
    """It overwrites its inputs."""
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    cos, sin = _doubled_rows(rope, positions, dtype)
    return lambda q, k: liger_rotary_pos_emb(q, k, cos, sin)


def flash_attention(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> Rotate:
    from flash_attn.layers.rotary import apply_rotary_emb

    cos, sin = rope.cos_sin(positions[0], dtype=dtype)

    def rotate(x: Tensor) -> Tensor:
        return apply_rotary_emb(x.transpose(1, 2), cos, sin, interleaved=rope.interleaved).transpose(1, 2)

    return lambda q, k: (rotate(q), rotate(k))


def others(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype, backward: bool) -> dict[str, Rotate]:
    """Every installed peer, besides transformers, that can do this case."""
    cuda = positions.is_cuda
    candidates = [
        (
            "rotary-embedding-torch",
            "rotary_embedding_torch",
            rotary_embedding_torch,
            rope.interleaved and not cuda,
        ),
        ("complex", "torch", complex_multiply, rope.interleaved),
        ("ONNX Runtime", "onnxruntime", onnx_runtime, dtype is torch.float32 and not cuda and not backward),
        ("Liger", "liger_kernel", liger, cuda and not rope.interleaved),
        ("flash-attention", "flash_attn", flash_attention, cuda),
    ]
    return {
        name: build(rope, positions, dtype)
        for name, package, build, applies in candidates
        if applies and importlib.util.find_spec(package)
    }


def _doubled_rows(rope: RotaryEmbedding, positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [
        row.repeat(1, 1, 2) for row in rope.cos_sin(positions, length=int(positions.max()) + 1, dtype=dtype)
    ]
