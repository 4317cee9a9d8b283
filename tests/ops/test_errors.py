import contextlib
import os
import subprocess
import sys

import pytest
import torch

import paddle_ops as po


def gru(t, **changes):
    arguments = {"input": t(5, 2, 4), "hx": None, "weight_ih": t(9, 4), "weight_hh": t(9, 3)}
    return po.gru(**(arguments | changes))


def assert_usable(device):
    assert po.softmax(torch.zeros(2, device=device)).tolist() == [0.5, 0.5]


BAD_CALLS = [
    (lambda t: po.softmax(t(2, 3), 2), r"softmax: dim must be in \[-2, 1\], but is 2"),
    (lambda t: po.log_softmax(t(2).long()), r"log_softmax: input must have dtype float32.* but has Long"),
    (lambda t: po.softmax(t(2), dtype=torch.int32), r"cast to dtype, must have dtype float32.* but has Int"),
    (lambda t: po.softmax(t(2, 2).to_sparse()), r"input must be a dense tensor"),
    (
        lambda t: po.layer_norm(t(2, 3), (2,)),
        r"normalized_shape must be the last sizes of .*\[2, 3\], but is \[2\]",
    ),
    (lambda t: po.layer_norm(t(2, 3), 3, t(4)), r"weight must have shape \[3\], but has \[4\]"),
    (lambda t: po.layer_norm(t(2, 3), 3, None, t(3).half()), r"bias must have dtype Float, but has Half"),
    (
        lambda t: po.layer_norm(t(2, 3), 3, t(3).to("meta")),
        r"weight must be on the input's device, .* but is on meta",
    ),
    (
        lambda t: po.layer_norm_forward(t(2, 3), begin_norm_axis=2),
        r"begin_norm_axis must be in \[-2, 1\], but is 2",
    ),
    (lambda t: po.layer_norm_grad(t(2, 4), t(2, 3), t(2), t(2)), r"grad_output must have shape \[2, 3\]"),
    (
        lambda t: po.layer_norm_grad(t(2, 3), t(2, 3), t(3), t(2)),
        r"mean must have shape \[2\], but has \[3\]",
    ),
    (lambda t: po.layer_norm_grad(t(2, 3), t(2, 3), t(2), t(2).half()), r"variance must have dtype Float"),
    (
        lambda t: po.linear(t(2, 3), t(4, 5)),
        r"linear: input must have a last size of 5, to match weight.*\[2, 3\]",
    ),
    (lambda t: po.linear(t(2, 3), t(2, 4, 3)), r"weight must have 2 dimensions, but has shape \[2, 4, 3\]"),
    (lambda t: po.linear(t(2, 3), t(4, 3).double()), r"weight must have dtype Float, but has Double"),
    (lambda t: po.linear(t(2, 3), t(4, 3), t(3)), r"bias must have shape \[4\], but has \[3\]"),
    (
        lambda t: po.linear(t(2, 3), t(4, 3), None, "elu"),
        r"activation must be one of .*gelu_tanh.* but is 'elu'",
    ),
    (lambda t: po.fc(t(2, 3), t(3, 4), in_num_col_dims=2), r"in_num_col_dims must be in \[1, 1\].* but is 2"),
    (lambda t: po.fc(t(2, 3), t(3, 8), padding_weights=True), r"fc: weight must have shape \[7, 8\]"),
    (lambda t: gru(t, input=t(5, 4)), r"gru: input must have 3 dimensions"),
    (lambda t: gru(t, hx=t(3, 3)), r"hx must have shape \[2, 3\], but has \[3, 3\]"),
    (lambda t: gru(t, weight_ih=t(8, 4)), r"weight_ih must have shape \[9, 4\]"),
    (lambda t: gru(t, weight_hh=t(8, 3)), r"weight_hh must have shape \[9, 3\]"),
    (lambda t: gru(t, bias_hh=t(3)), r"bias_hh must have shape \[9\]"),
    (lambda t: gru(t, lengths=[1, 6]), r"lengths must be in \[0, 5\], but one is 6"),
    (lambda t: gru(t, lengths=[1, -1]), r"lengths must be in \[0, 5\], but one is -1"),
    (lambda t: gru(t, lengths=[1]), r"lengths must have shape \[2\]"),
    (lambda t: gru(t, lengths=[1.5, 2]), r"lengths must have an integer dtype, but has Float"),
    (lambda t: gru(t, resets=t(5, 2).long()), r"resets must have dtype Bool"),
    (lambda t: gru(t, resets=t(2, 5).bool()), r"resets must have shape \[5, 2\]"),
    (lambda t: gru(t, gate_activation="gelu"), r"gate_activation must be one of .* but is 'gelu'"),
    (
        lambda t: po.dynamic_gru(t(5, 6), [2, 2], t(2, 6)),
        r"lengths must add up to the input's 5 rows, but add up to 4",
    ),
    (lambda t: po.dynamic_gru(t(5, 6), [5], t(2, 5)), r"weight must have shape \[2, 6\]"),
    (lambda t: po.dynamic_gru(t(5, 6), [5], t(2, 6), None, t(2, 2)), r"h0 must have shape \[1, 2\]"),
    (
        lambda t: po.nn.GRU(4, 3, 2).to(t().device)(t(5, 2, 4), t(1, 2, 3)),
        r"hx must have shape \[2, 2, 3\], but has \[1, 2, 3\]",
    ),
    (lambda t: po.nn.GRU(4, 3, activation="gelu"), r"activation must be one of .* but is 'gelu'"),
    (lambda t: po.nn.Linear(4, 3, activation="elu"), r"activation must be one of .* but is 'elu'"),
    (lambda t: po.softmax([1.0, 2.0]), r"softmax: input must be of type Tensor, but is of type list"),
    (lambda t: po.softmax(t(2), 0.5), r"softmax: dim must be of type int, but is of type float"),
    (lambda t: po.cast(t(2), "float16"), r"cast: dtype must be of type ScalarType, but is of type str"),
    (lambda t: po.layer_norm(t(2, 3), 3, eps=None), r"eps must be of type float, but is of type NoneType"),
    (lambda t: po.layer_norm(t(2, 3).int(), 3), r"layer_norm: input must have dtype float32.* but has Int"),
    (lambda t: po.linear(t(2, 3), t(4, 3), None, torch.nn.ReLU()), r"activation must be of type str.* ReLU"),
    (lambda t: po.fc(t(2, 3), t(3, 4).to_sparse()), r"fc: weight must be a dense tensor"),
    (lambda t: po.linear(t(), t(4, 3)), r"linear: input must have at least 1 dimension"),
    (lambda t: po.linear(t(2, 3), t(4, 3), t(4).to("meta")), r"bias must be on the input's device"),
    (lambda t: gru(t, lengths=2), r"gru: lengths must be of type Tensor.* but is of type int"),
    (lambda t: gru(t, hx=t(2, 3).double()), r"hx must have dtype Float, but has Double"),
    (lambda t: gru(t, hx=t(2, 4)), r"hx must have shape \[2, 3\], but has \[2, 4\]"),
    (lambda t: gru(t, resets=t(5, 2).bool().to("meta")), r"resets must be on the input's device"),
    (
        lambda t: po.nn.GRU(4, 3).to(t().device)(t(5, 2, 7)),
        r"GRU: input must have a last size of 4, to match weight_ih",
    ),
    (lambda t: po.nn.GRUCell(4, 3).to(t().device)(t(2, 4), t(3, 3)), r"GRUCell: hx must have shape \[2, 3\]"),
    (lambda t: po.debug.limit_capability((7, 10)).__enter__(), r"capability must be \(major, minor\)"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_arguments_are_named_before_any_launch(device, call, message):
    def expect_error():
        with pytest.raises((RuntimeError, ValueError, IndexError, TypeError), match=message):
            call(lambda *shape: torch.ones(shape, device=device))

    assert all(launch.kernel.startswith("cast") for launch in po.debug.explain(expect_error))
    assert_usable(device)


@pytest.mark.gpu
def test_operands_left_on_the_cpu_are_named():
    with pytest.raises(RuntimeError, match="weight must be on the input's device, cuda:0, but is on cpu"):
        po.linear(torch.ones(2, 3, device="cuda"), torch.ones(4, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        po.softmax,
        lambda x: po.layer_norm(x, 64),
        lambda x: po.cast(x, torch.float64),
        lambda x: po.linear(x, x[0, :64]),
        lambda x: po.gru(x, None, x[0, :192], x[0, :192]),
    ],
    ids=["softmax", "layer_norm", "cast", "linear", "gru"],
)
def test_a_result_too_large_for_the_card(call):
    with pytest.raises(torch.OutOfMemoryError):
        call(torch.ones(1, device="cuda").expand(1 << 20, 1 << 14, 64))
    assert_usable("cuda")


@contextlib.contextmanager
def memory_left(megabytes):
    """Earlier tests leave gaps in the allocator's segments, which are filled first."""
    torch.cuda.empty_cache()
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    gaps = sorted((block["size"] for block in blocks if block["state"] == "inactive"), reverse=True)
    _fillers = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in gaps]
    allowed = torch.cuda.memory_reserved() + (megabytes << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_scratch_too_large_for_the_card_leaks_nothing():
    """The output takes 512 MB, and the projections three times that."""
    weights = [torch.ones(shape, device="cuda") for shape in [(96, 1), (96, 32)]]
    x = torch.ones(64, 1 << 16, 1, device="cuda")
    before = torch.cuda.memory_allocated()
    with memory_left(1024), pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 1\.50 GiB"):
        po.gru(x, None, *weights, reset_after=False)
    assert torch.cuda.memory_allocated() == before
    assert_usable("cuda")


@pytest.mark.gpu
def test_a_backward_pass_that_ran_out_of_memory_is_right_or_refused_when_tried_again():
    """The GRU writes over its saved gates, and allocates after that too."""
    model, x = po.nn.GRU(256, 256, device="cuda"), torch.randn(32, 1024, 256, device="cuda")
    seed = torch.randn_like(x)

    def gradients(output):
        return torch.autograd.grad(output, list(model.parameters()), seed)

    want, errors = gradients(model(x)[0]), []
    for megabytes in range(0, 256, 8):
        output, _ = model(x)
        try:
            with memory_left(megabytes):
                got = gradients(output)
        except torch.OutOfMemoryError:
            try:
                got = gradients(output)
            except RuntimeError as error:
                errors.append(str(error))
                continue
        assert all(map(torch.equal, got, want))
    assert 0 < len(errors) < 32
    assert all("modified by an inplace operation" in error for error in errors)


@pytest.mark.gpu
def test_a_card_without_kernels_says_how_to_rebuild():
    """The driver is told to ignore machine code and to compile no PTX, which leaves it nothing to run."""
    script = "import torch, paddle_ops; paddle_ops.softmax(torch.empty(2, device='cuda'))"
    environment = os.environ | {
        "CUDA_FORCE_PTX_JIT": "1",
        "CUDA_DISABLE_PTX_JIT": "1",
        "CUDA_CACHE_DISABLE": "1",
    }
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    major, minor = torch.cuda.get_device_capability()
    assert f"reinstall it with TORCH_CUDA_ARCH_LIST={major}.{minor}" in result.stderr
