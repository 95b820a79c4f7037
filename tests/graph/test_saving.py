"""A model overwrites a cache or a state between a layer's forward pass and its backward pass."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.graph.harness import assert_like_eager, leaves, without_generated_code
from tests.harness import DEVICE


def conv(x, w):
    return F.conv3d(x, w, padding=(1, 0, 0))


def gain(state):
    return state[0, :, :1, :1, :1]


# Eager torch saves nothing that shares the state's memory.
LAYERS = {
    "a cache": lambda x, state, w: F.conv3d(torch.cat([state[:, :, -2:], x], 2), w),
    "channels": lambda x, state, w: conv(torch.cat([state[:, :1], x[:, :1]], 1), w),
    "padding": lambda x, state, w: conv(F.pad(state, (1, 1)), w),
    "a padded copy": lambda x, state, w: conv(F.pad(state.clone(), (1, 1)), w),
    "a copy": lambda x, state, w: conv(state.clone(), w),
    "a copied image": lambda x, state, w: F.conv2d(state.flatten(2, 3).clone(), w[..., 0]),
    "a copy of what is saved": lambda x, state, w: ((h := x.sin()).clone(), conv(h, w)),
    "one part": lambda x, state, w: conv(torch.cat([state], 1), w),
    "no padding": lambda x, state, w: conv(F.pad(state, (0, 0)), w),
    "one repeat": lambda x, state, w: conv(
        state.clone().movedim(1, -1).repeat(1, 1, 1, 1, 1).movedim(-1, 1), w
    ),
    "a shift": lambda x, state, w: conv(F.pad(state, (1, -1)), w),
    "idle dropout": lambda x, state, w: conv(F.pad(F.dropout(state, training=False), (1, 1)), w),
    "a copied cache": lambda x, state, w: F.conv3d(torch.cat([state.clone()[:, :, 1:], x], 2), w),
    "a copy that is returned": lambda x, state, w: ((h := x.sin()).clone(), conv(F.pad(h, (1, 1)), w)),
    "upsampling": lambda x, state, w: conv(F.interpolate(state, scale_factor=2), w),
    "a norm's residual": lambda x, state, w: F.silu(F.group_norm(conv(x, w), 1) + state),
    "a convolution's residual": lambda x, state, w: F.silu(conv(x, w) + state),
    "a result that is returned": lambda x, state, w: F.leaky_relu(conv(x, w)),
}
# Here Inductor may save the state itself, so plain torch.compile is silently wrong for most.
COPIES = {
    "a copy as a residual": lambda x, state, w: F.silu(F.group_norm(conv(x, w), 1) + state.clone()),
    "a gate": lambda x, state, w: conv(x, w) * (state * 2),
    "a norm's bias": lambda x, state, w: F.silu(
        F.group_norm(conv(x, w), 1, w[0, :, 0, 0, 0], gain(state).view(2))
    ),
    "an RMS norm's bias": lambda x, state, w: F.silu(F.normalize(conv(x, w)) + gain(state)),
}


def assert_same_step(layer, is_inside, state_of=lambda whole: whole):
    def forward(x, state, w):
        output = layer(x, state, w)
        if is_inside:
            state.copy_(x.sin())
        return output

    def step(run):
        torch.manual_seed(0)
        # A layer copies an operand that is not channels-last, which would hide the fault.
        x, whole = torch.randn(2, 2, 3, 3, 4, 2, dtype=torch.float64, device=DEVICE).movedim(-1, 2)
        state, (w,) = state_of(whole.clone()), leaves((2, 2, 3, 1, 1))
        outputs = tree_leaves(run(x, state, w))
        if not is_inside:
            state.mul_(3), outputs[0].neg_()
        return state, outputs, torch.autograd.grad(outputs[-1].sin().sum(), w)

    torch.compiler.reset()
    assert_close(step(torch.compile(forward, backend="voxkern", fullgraph=True)), step(forward))


@pytest.mark.versions
@pytest.mark.parametrize("name", LAYERS | COPIES)
def test_the_graph_may_overwrite_its_state(name):
    with without_generated_code():
        assert_same_step((LAYERS | COPIES)[name], is_inside=True)


@pytest.mark.parametrize("name", LAYERS)
def test_the_caller_may_overwrite_the_state_and_the_result(name):
    with without_generated_code():
        assert_same_step(LAYERS[name], is_inside=False)


@pytest.mark.sweep
@pytest.mark.parametrize("has_gaps", [False, True])
def test_inductors_generated_code_keeps_the_snapshot(has_gaps):
    def layer(x, state, w):
        return conv(state.clone(), w) * (state[:, :, :1] * 2)

    assert_same_step(layer, True, lambda whole: whole.repeat(1, 1, 1, 1, 2)[..., :4] if has_gaps else whole)


@pytest.mark.versions
def test_the_graph_may_overwrite_an_input_that_needs_a_gradient():
    def forward(x, w):
        output = conv(F.pad(x.clone(), (1, 1)), w).sum(4, True) * x.sigmoid()
        x.mul_(2)
        return output

    x, w = leaves((2, 2, 3, 3, 4), (2, 2, 3, 1, 1))
    torch.compiler.reset()
    with without_generated_code():
        runs = torch.compile(forward, backend="voxkern"), forward
        assert_close(*(torch.autograd.grad(run(x * 1, w).sum(), (x, w)) for run in runs))


def test_a_residual_may_be_added_in_place_to_what_was_padded():
    def run(x, w):
        hidden = x.abs()
        hidden += F.conv1d(F.pad(hidden, (2, 0)), w)
        return hidden

    assert_like_eager(run, *leaves((2, 4, 8), (4, 4, 3)))


def test_a_half_precision_input_may_change_after_its_widened_copy_is_normalised():
    def run(x):
        hidden = x * 2
        normed = F.group_norm(hidden.float(), 1).half()
        return hidden.add_(normed)

    assert_like_eager(run, *leaves((2, 2, 8), dtype=torch.float16))


@pytest.mark.parametrize(("context", "cats"), [(torch.no_grad, 0), (contextlib.nullcontext, 1)])
def test_the_graphs_own_inputs_are_folded_only_without_gradients(context, cats):
    with context():
        backend = assert_like_eager(LAYERS["a cache"], *leaves(*[(1, 2, 2, 2, 2)] * 2, (2, 2, 3, 1, 1)))
    assert backend.names["cat"] == cats
