"""Two gloo ranks, each with half of a batch, must find the gradients of one process with all of it."""

import os

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import paddle_ops as po

from support.launches import kernels
from support.modules import Model

RANKS = 2


def build(device):
    torch.manual_seed(0)
    model = Model()
    model.log_softmax.dim = 1  # not over the batch
    return po.convert(model).to(device, torch.float64), torch.randn(5, 8, 6, dtype=torch.float64).to(device)


def with_ddp(model, mesh):
    return DistributedDataParallel(model)


def with_fsdp(model, mesh):
    for part in (model.mlp, model.gru, model.norm, model):
        fully_shard(part, mesh=mesh)
    return model


def check_gradients(wrap, mesh, device):
    whole, x = build(device)
    whole(x)[:, 0].mean().backward()
    model, _ = build(device)
    wrapped, own = wrap(model, mesh), x.chunk(RANKS, 1)[mesh.get_rank()]
    assert bool(kernels(lambda: wrapped(own)[:, 0].mean().backward())) == (device == "cuda")
    for (name, want), got in zip(whole.named_parameters(), model.parameters(), strict=True):
        if isinstance(got, DTensor):
            torch.testing.assert_close(got.grad.to_local(), want.grad.chunk(RANKS)[mesh.get_rank()], msg=name)
        else:
            torch.testing.assert_close(got.grad, want.grad, msg=name)
        assert want.grad.abs().sum() > 0


def check_dtensors(mesh, device):
    _, x = build(device)
    sharded = distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None)
    for fn in (po.softmax, lambda x: po.layer_norm(x, 6), lambda x: po.cast(x, torch.float32)):
        torch.testing.assert_close(fn(sharded).to_local(), fn(x).chunk(RANKS, 1)[mesh.get_rank()])


def run_rank(rank, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.cuda.init()
    mesh = init_device_mesh(device, (RANKS,))
    check_gradients(with_ddp, mesh, device)
    check_gradients(with_fsdp, mesh, device)
    check_dtensors(mesh, device)
    distributed.destroy_process_group()
    store.with_name(f"passed{rank}").touch()


def test_ddp_fsdp_and_dtensors(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", device), RANKS)
    assert len(list(tmp_path.glob("passed*"))) == RANKS
