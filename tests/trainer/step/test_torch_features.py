"""Steps that compile, trace or transform the model, or use sparse tensors, run as they do without the callback."""

from tempfile import TemporaryDirectory

import pytest
import torch
from tiny_runs import Classifier, call_seeded, fit, make_callback, make_dataset, make_loader, make_mlp, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from lightning_mcdu import MCDropoutError

X, Y = make_dataset().tensors


def compute_with_gradient(module, x):
    module.log("norm", torch.func.grad(lambda each: module(each).sum())(x).norm())
    return module(x)


def compute_with_jacobian(module, x):
    logits = module(x)
    module.log("norm", torch.vmap(torch.func.jacrev(module.net))(x).norm())
    return logits


def compute_after_trace(module, x):
    with TemporaryDirectory() as directory, SummaryWriter(directory) as writer:
        writer.add_graph(module.net, x)
    return module(x)


def compute_from_sparse(module, x):
    identity = nn.Identity()(torch.eye(len(x)).to_sparse())
    return module(torch.sparse.mm(identity, x.to_sparse().to_dense()))


@torch.enable_grad()
def compute_with_saliency(module, x):
    x = nn.Identity()(x.clone().requires_grad_())
    logits = module(x)
    logits.sum().backward()
    module.log("norm", x.grad.norm())
    return logits.detach()


@pytest.mark.parametrize(
    "compute",
    [compute_with_gradient, compute_with_jacobian, compute_after_trace, compute_from_sparse, compute_with_saliency],
)
def test_the_step_is_unchanged_and_scored(compute):
    def fit_module(*callbacks):
        module = Classifier(step=lambda module, batch: F.cross_entropy(compute(module, batch[0]), batch[1]))
        trainer = call_seeded(lambda: fit(module, *callbacks, inference_mode=False, max_epochs=2))
        return module, (module.state_dict(), module.losses, trainer.callback_metrics.get("norm"))

    _, expected_state = fit_module()
    module, state = fit_module(callback := make_callback(pool=X))
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
    expected_nll = F.cross_entropy(module.eval()(X), Y).item()
    assert callback.results["val"].summary["dropout_off_nll"] == pytest.approx(expected_nll, rel=1e-5)
    torch.testing.assert_close(callback.results["pool"].bald, callback.results["val"].bald)


def test_dropout_within_a_transform_is_not_left_out():
    def step(module, batch):
        return F.cross_entropy(module.net[2](torch.vmap(module.net[:2])(batch[0])), batch[1])

    with pytest.raises(MCDropoutError, match=r"transform of `torch\.func`.*forward_fn"):
        validate(Classifier(step=step))


@pytest.mark.parametrize("caller", ["step", "forward"])
def test_a_compiled_method_is_not_compiled_again(caller):
    def count_graphs(*callbacks):
        graphs = []

        def compile_graph(graph, _):
            graphs.append(graph)
            return graph

        class Compiled(Classifier):
            @torch.compile(backend=compile_graph)
            def compute_logits(self, x):
                return self.net(x)

            def forward(self, x):
                return self.compute_logits(x)

            def training_step(self, batch):
                return F.cross_entropy(
                    self(batch[0]) if caller == "forward" else self.compute_logits(batch[0]), batch[1]
                )

            validation_step = training_step

        torch.compiler.reset()
        fit(Compiled(make_mlp()), *callbacks, val=make_loader(), max_epochs=2)
        return len(graphs)

    assert count_graphs(callback := make_callback(pool=X)) == count_graphs()
    assert callback.results["val"].bald.min() > 0
