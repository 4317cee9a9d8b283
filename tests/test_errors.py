import subprocess
import sys

import pytest
import torch

import paddle_ops as po


def gru(t, **changes):
    arguments = {"input": t(5, 2, 4), "hx": None, "weight_ih": t(9, 4), "weight_hh": t(9, 3)}
    return po.gru(**(arguments | changes))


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
    (lambda t: po.linear(t(2, 3), t(4, 5)), r"linear: weight must have shape \[4, 3\], but has \[4, 5\]"),
    (lambda t: po.linear(t(2, 3), t(3)), r"weight must have 2 dimensions, but has shape \[3\]"),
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
    (lambda t: gru(t, weight_ih=t(9, 5)), r"weight_ih must have shape \[9, 4\]"),
    (lambda t: gru(t, weight_hh=t(8, 3)), r"weight_hh must have shape \[9, 3\]"),
    (lambda t: gru(t, bias_hh=t(3)), r"bias_hh must have shape \[9\]"),
    (lambda t: gru(t, lengths=[1, 6]), r"lengths must be in \[0, 5\], but one is 6"),
    (lambda t: gru(t, lengths=[1, -1]), r"lengths must be in \[0, 5\], but one is -1"),
    (lambda t: gru(t, lengths=[1]), r"lengths must have shape \[2\]"),
    (lambda t: gru(t, lengths=[1.5, 2]), r"lengths must have an integer dtype, but has Float"),
    (lambda t: gru(t, resets=t(5, 2)), r"resets must have dtype Bool"),
    (lambda t: gru(t, resets=t(2, 5).bool()), r"resets must have shape \[5, 2\]"),
    (lambda t: gru(t, gate_activation="gelu"), r"gate_activation must be one of .* but is 'gelu'"),
    (
        lambda t: po.dynamic_gru(t(5, 6), [2, 2], t(2, 6)),
        r"lengths must add up to the input's 5 rows, but add up to 4",
    ),
    (lambda t: po.dynamic_gru(t(5, 6), [5], t(2, 5)), r"weight must have shape \[2, 6\]"),
    (lambda t: po.dynamic_gru(t(5, 6), [5], t(2, 6), None, t(2, 2)), r"h0 must have shape \[1, 2\]"),
    (
        lambda t: po.nn.GRU(4, 3, 2)(t(5, 2, 4), t(1, 2, 3)),
        r"hx must have shape \[2, batch, 3\], but has \[1, 2, 3\]",
    ),
    (lambda t: po.nn.GRU(4, 3, activation="gelu"), r"activation must be one of .* but is 'gelu'"),
    (lambda t: po.nn.Linear(4, 3, activation="elu"), r"activation must be one of .* but is 'elu'"),
    (lambda t: po.debug.limit_capability((7, 10)).__enter__(), r"capability must be \(major, minor\)"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_arguments_are_named_before_any_launch(device, call, message):
    def expect_error():
        with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
            call(lambda *shape: torch.ones(shape, device=device))

    assert all(launch.kernel.startswith("cast") for launch in po.debug.explain(expect_error))


def test_another_torch_version_says_how_to_reinstall():
    script = "import torch; torch.__version__ = '9.9.9'; import paddle_ops"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    message = result.stderr.splitlines()[-1]
    assert message.startswith(
        f"ImportError: paddle_ops was built for torch {torch.__version__} but torch 9.9.9"
    )
    assert "pip install --force-reinstall" in message
