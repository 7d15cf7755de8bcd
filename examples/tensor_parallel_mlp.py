"""An MLP divided among processes: the first layer by columns with its GELU fused, and the second by rows.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_mlp.py

With a GPU for each process it uses NCCL. Otherwise it uses gloo, with tensors on the host.
"""

import os

import torch
import torch.distributed as dist
from torch.nn import functional

from cutlass_numba.torch import linear

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every process makes the whole model, and keeps its share
width, hidden = 64, 96 * ranks
x, up, up_bias, down, down_bias = (
    (torch.randn(shape) / 4).to(device)
    for shape in ((40, width), (hidden, width), (hidden,), (width, hidden), (width,))
)
share = slice(rank * hidden // ranks, (rank + 1) * hidden // ranks)

activations = linear(x, up[share], up_bias[share], epilogue=functional.gelu)
y = linear(activations, down[:, share], down_bias if rank == 0 else None)
dist.all_reduce(y)  # the only communication

whole = functional.gelu(functional.linear(x.double(), up.double(), up_bias.double()))
torch.testing.assert_close(y, functional.linear(whole, down.double(), down_bias.double()).float())
if rank == 0:
    print(f"the MLP over {ranks} processes matches PyTorch")
dist.destroy_process_group()
