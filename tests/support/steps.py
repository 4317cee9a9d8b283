"""Steps for `po.scan`, in the form of benchmarks/scan.py, and the comparison with their loop."""

import random
import warnings

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import paddle_ops as po
from benchmarks.scan import CELLS, attentional_gru, entity_aware_lstm, layer_normed_lstm, slstm

from support.accuracy import relative_error


def loop(step, state, xs, dim=0, reverse=False, lengths=None):
    """Written apart from the package's own."""
    steps, outputs = tree_leaves(xs)[0].shape[dim], {}
    for time in reversed(range(steps)) if reverse else range(steps):
        after, y = step(state, tree_map(lambda x, time=time: x.select(dim, time), xs))
        if lengths is not None:

            def keep(new, old, time=time):
                is_live = time < torch.as_tensor(lengths, device=new.device)
                return torch.where(is_live.view(-1, *[1] * (new.dim() - 1)), new, old)

            after, y = tree_map(keep, after, state), tree_map(lambda each: keep(each, 0), y)
        state, (outputs[time], structure) = after, tree_flatten(y)
    columns = zip(*(outputs[time] for time in range(steps)), strict=True)
    return state, tree_unflatten([torch.stack(each, dim) for each in columns], structure)


def fused(*args, **kwargs):
    """`po.scan`, which must take the kernels."""
    results = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "scan runs")
        assert po.debug.scan_sources(lambda: results.append(po.scan(*args, **kwargs)))
    return results[0]


def results_of(run, cell, sizes, device, dtype, drawn_in=None, **options):
    """The final states, the outputs and every gradient. Equal arguments draw equal tensors."""
    generator, leaves = torch.Generator().manual_seed(0), []

    def draw(shape, scale=1):
        return (scale * torch.randn(shape, generator=generator)).to(drawn_in or dtype).to(device, dtype)

    def make(*shape, scale=1):
        leaves.append(draw(shape, scale).requires_grad_())
        return leaves[-1]

    results = tree_leaves(run(*cell(make, *sizes), **options))
    roots = [each for each in results if each.requires_grad]
    seeds = [draw(each.shape).to(each.dtype) for each in roots]
    return [*results, *torch.autograd.grad(roots, leaves, seeds, allow_unused=True, materialize_grads=True)]


def assert_like_the_loop(cell, sizes, device, dtype=torch.float64, run=fused, stock=loop, **options):
    """Against float64, within twice the loop's error and a few roundings."""
    got, want = (results_of(each, cell, sizes, device, dtype, **options) for each in (run, stock))
    exact = (
        want
        if dtype == torch.float64
        else results_of(loop, cell, sizes, device, torch.float64, dtype, **options)
    )
    floor = 1e-10 if dtype == torch.float64 else 4 * torch.finfo(dtype).eps
    for index, (ours, theirs, right) in enumerate(zip(got, want, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        error, allowed = relative_error(ours, right), 2 * relative_error(theirs, right) + floor
        assert error <= allowed < 0.5, f"result {index}: error {error:.3g}, allowed {allowed:.3g}"


def peephole_lstm(make, steps, batch, units):
    weight, peepholes = make(units, 4 * units, scale=units**-0.5), make(3, units, scale=0.5)

    def step(state, x):
        h, c = state
        g, i, f, o = torch.addmm(x, h, weight).split(units, 1)
        c = (f + peepholes[1] * c).sigmoid() * c + (i + peepholes[0] * c).sigmoid() * g.tanh()
        h = (o + peepholes[2] * c).sigmoid() * c.tanh()
        return (h, c), (h, c)

    return step, (make(batch, units), make(batch, units)), make(steps, batch, 4 * units)


def textbook_gru(make, steps, batch, units):
    """Two rounds of products, each on `cat([x, h])`, with a weight for each gate."""
    weights = [make(units, 3 + units, scale=units**-0.5) for _ in range(3)]
    biases = [make(units) for _ in range(3)]

    def step(h, x):
        r, z = (F.linear(torch.cat([x, h], 1), weights[i], biases[i]).sigmoid() for i in range(2))
        h = z * h + (1 - z) * F.linear(torch.cat([x, r * h], 1), weights[2], biases[2]).tanh()
        return h, h

    return step, make(batch, units), make(steps, batch, 3)


def rollout(make, steps, batch, units):
    """An agent's: `done` clears the state before its product, and a head reads each output."""
    weights = [make(4 * units, size, scale=size**-0.5) for size in (5, units)]
    biases, head = [make(4 * units) for _ in range(2)], make(3, units)

    def step(state, inputs):
        x, done = inputs
        h, c = torch.lstm_cell(x, [(1 - done)[:, None] * each for each in state], *weights, *biases)
        return (h, c), F.linear(h, head).log_softmax(-1)

    xs = make(steps, batch, 5)
    return step, (make(batch, units), make(batch, units)), (xs, (make(steps, batch) > 1).to(xs.dtype))


def gru_cell(make, steps, batch, units):
    weights = [make(3 * units, size, scale=size**-0.5) for size in (5, units)]
    biases = [make(3 * units) for _ in range(2)]

    def step(h, x):
        h = torch.gru_cell(x, h, *weights, *biases)
        return h, h

    return step, make(batch, units), make(steps, batch, 5)


def independent_rnn(make, steps, batch, units):
    """No product at all."""
    decay = make(units, scale=0.5)

    def step(h, x):
        h = F.leaky_relu(decay * h + x)
        return h, 2 * h

    return step, make(batch, units), make(steps, batch, units)


def rms_normed_highway(make, steps, batch, units):
    """A norm between two rounds."""
    first, second, gain = *(make(units, units, scale=units**-0.5) for _ in range(2)), make(units)

    def step(state, x):
        inner = F.rms_norm(F.gelu(state["h"] @ first + x), [units], gain, 1e-5)
        gate = x.sigmoid()
        return {"h": gate * state["h"] + (1 - gate) * (0.5 * inner @ second).tanh()}, inner

    return step, {"h": make(batch, units)}, make(steps, batch, units)


def five_gates(make, steps, batch, units):
    weight = make(5 * units, units, scale=0.5 * units**-0.5)

    def step(state, x):
        *forgets, candidate, output = (x + F.linear(state[0], weight)).chunk(5, 1)
        memories = [f.sigmoid() * m + candidate.tanh() for f, m in zip(forgets, state[1:], strict=True)]
        h = output.sigmoid() * sum(memories).tanh()
        return [h, *memories], h

    return step, [make(batch, units) for _ in range(4)], make(steps, batch, 5 * units)


def other_spellings(make, steps, batch, units):
    """Einsums, the state on the right of a product, and gates that change places."""
    four, one = make(2, 2, units, units, scale=units**-0.5), make(units, units, scale=units**-0.5)

    def step(h, x):
        gates = torch.einsum("ijed,bd->bije", four, h).transpose(1, 2).flatten(1, 2)
        r, z, *others = gates.sigmoid().unbind(1)
        candidate = (one @ (r * h).T).T + x * others[0] - others[1]
        h = torch.lerp(candidate.tanh(), h, z)
        return h, (h, gates)

    return step, make(batch, units), make(steps, batch, units)


STEPS = [
    *CELLS,
    peephole_lstm,
    textbook_gru,
    rollout,
    gru_cell,
    independent_rnn,
    rms_normed_highway,
    five_gates,
    other_spellings,
]
# Each with a batch and units. Under TF32 their three best plans reach every strategy that takes an own cell.
PLANNED_STEPS = [
    (entity_aware_lstm, 40, 640),
    (attentional_gru, 9, 60),
    (layer_normed_lstm, 150, 100),
    (layer_normed_lstm, 9, 64),
    (peephole_lstm, 33, 200),
    (textbook_gru, 9, 128),
    (five_gates, 12, 160),
    (slstm, 17, 256),
]

UNARY = [
    *(
        torch.tanh,
        torch.sigmoid,
        torch.relu,
        torch.sin,
        torch.cos,
        torch.erf,
        torch.atan,
        torch.abs,
        torch.neg,
    ),
    *(F.silu, F.gelu, F.elu, F.softplus, F.softsign, F.hardtanh, F.logsigmoid, F.mish, F.selu),
    torch.Tensor.detach,
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: (x * x + 1).sqrt(),
    lambda x: (x.abs() + 1).log(),
    lambda x: (-x.square()).exp(),
    lambda x: (x.abs() + 0.5) ** 0.3,
    lambda x: 1 - 0.5 * x,
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    lambda x: x - x.mean(-1, keepdim=True),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > b, a.tanh(), b),
    lambda a, b: torch.lerp(a, b, 0.3),
    lambda a, b: torch.addcmul(a, a, b.tanh(), value=0.5),
    lambda a, b: a.masked_fill(b < 0, 0.25),
]


def random_step(seed):
    def cell(make, steps, batch, units):
        rng = random.Random(seed)
        gates, second_gates, states = rng.randint(0, 3), rng.choice([0, 0, 1, 2]), rng.randint(1, 3)
        weights = [make(units, count * units, scale=units**-0.5) for count in (gates, second_gates) if count]
        shapes = [(units,), (batch, units), (batch, 1), (), (1, units)]
        constants = [make(*rng.choice(shapes)) for _ in range(rng.randint(0, 2))]
        xs = [
            make(steps, batch, units),
            *(make(steps, *rng.choice(shapes)) for _ in range(rng.randint(0, 2))),
        ]
        # Each is a function, and how far back its operands lie among the values so far.
        programs = [
            [
                (rng.choice(BINARY if arity == 2 else UNARY), [rng.randint(0, 3), rng.randint(0, 20)][:arity])
                for arity in rng.choices([1, 2, 2], k=rng.randint(least, 5))
            ]
            for least in [0] * len(weights) + [3]
        ]
        picks = [rng.randint(0, 4) for _ in range(states + rng.randint(1, 2))]

        def step(state, x):
            values = [*(each.expand(batch, units) for each in (*constants, *x)), *state]
            for index, program in enumerate(programs):
                for function, backs in program:
                    values.append(function(*(values[-1 - back % len(values)] for back in backs)))
                if index < len(weights):
                    products = (values[-1] @ weights[index]).split(units, 1)
                    values += [each + x[0] for each in products]
            chosen = [values[-1 - back % len(values)] for back in picks]
            return [(new + 0.5 * old).tanh() for new, old in zip(chosen, state, strict=False)], chosen[
                states:
            ]

        return step, [make(batch, units) for _ in range(states)], xs

    return cell
