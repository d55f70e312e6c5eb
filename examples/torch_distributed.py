"""Trains a compiled model in two processes, with DistributedDataParallel and gloo, and checks it against eager.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 examples/torch_distributed.py
"""

import copy

import torch
from torch import distributed, nn

import dnnjit.torch

STEPS, BATCH, FEATURES = 20, 32, 16


def train(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    distributed.init_process_group("gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 2))
    x = torch.randn(size, BATCH, FEATURES)
    labels = (x[..., 0] * x[..., 1] > 0).long()

    alone = copy.deepcopy(model)
    train(alone, x.flatten(0, 1), labels.flatten())
    losses = train(torch.compile(nn.parallel.DistributedDataParallel(model), backend="dnnjit"), x[rank], labels[rank])

    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-3)
    print(f"rank {rank}: loss {losses[0]:.3f} -> {losses[-1]:.3f}; the weights match eager's on the whole batch")
    if rank == 0:
        print(dnnjit.torch.report())
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
