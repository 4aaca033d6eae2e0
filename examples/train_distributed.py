"""Trains the small Transformer on Python's own manual with FSDP2, built on the meta device.

torchrun --standalone --nproc-per-node=2 examples/train_distributed.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from torch_rope import RotaryEmbedding, Transformer

BATCH, LENGTH = 8, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))

    with torch.device("meta"):
        model = Transformer(256, 128, num_heads=4, num_layers=2, encoding=RotaryEmbedding(32), qk_norm=True)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=device)  # the encoding has no buffer to fill in again
    torch.manual_seed(dist.get_rank())
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()

    windows = torch.tensor(list("\n".join(topics.values()).encode()), device=device).unfold(0, LENGTH + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step:4}  loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
