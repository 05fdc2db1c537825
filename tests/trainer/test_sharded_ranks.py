"""Models that ``fully_shard`` divides between two real CPU ranks. All scenarios share one launch."""

import pickle
import traceback
import warnings
import weakref
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from launching import TIMEOUT, find_free_port, launch_ranks, set_up_rank
from lightning.pytorch.strategies import ModelParallelStrategy
from tiny_runs import (
    Classifier,
    Stream,
    assert_results_close,
    call_seeded,
    estimate,
    fit,
    make_callback,
    make_dataset,
    make_loader,
    make_trainer,
    validate,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

from lightning_mcdu import MCDropoutError, estimate_uncertainty, fit_temperature, sample_passes
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.sharded.scope import serve_shards
from lightning_mcdu.sampling.small_weights import find_small_weights

X = make_dataset().tensors[0]
SCENARIOS = []


def register_scenario(function):
    """Each rank calls ``function(rank)``, which asserts what it tests."""
    SCENARIOS.append(function)
    return function


def make_net():
    """The sizes are odd, so that the shards are uneven. The root has parameters of its own."""

    def make_layers():
        blocks = [nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Dropout(0.3)) for _ in range(2)]
        return nn.Sequential(nn.Linear(4, 7), *blocks, nn.Linear(7, 3))

    return call_seeded(make_layers)


def shard_layers(net, **options):
    for layer in list(net)[1:-1]:
        fully_shard(layer, **options)
    return fully_shard(net, **options)


def shard_as_group(net):
    fully_shard([net[1], net[2]])
    return fully_shard(net)


def shard_columns(weight):
    return Shard(1) if weight.ndim == 2 and weight.shape[1] % 2 == 0 else None


def shard_on_mesh(shape, net):
    return shard_layers(net, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))


def get_local_weights(model):
    return {name: weight.to_local().clone() for name, weight in model.state_dict().items()}


def consolidate(net):
    plain_net = make_net()
    plain_net.load_state_dict({name: weight.full_tensor() for name, weight in net.state_dict().items()})
    return plain_net


class ShardedClassifier(Classifier):
    def __init__(self, net=None, step=None, shard=shard_layers):
        super().__init__(make_net() if net is None else net, step)
        self.shard = shard

    def configure_model(self):
        shard, self.shard = self.shard, None
        if shard:
            shard(self.net)


def make_options(**options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, timeout=TIMEOUT)
    return {"strategy": strategy, "devices": 2} | options


def assert_all_close(results, expected_results):
    assert results.keys() == expected_results.keys()
    for name, expected in expected_results.items():
        assert_results_close(results[name], expected)
        assert results[name].picks.tolist() == expected.picks.tolist()


@register_scenario
def check_callback_scores(rank):
    for data, settings in (
        (make_dataset(), {"pool": make_dataset(13, 1), "probes": {"far": X[:1] * 9}}),
        (make_dataset(1), {"pool": X, "acquisition": "epig"}),
        (make_dataset(), {"max_samples": 7, "add_dropout": 0.2}),
    ):
        results = validate(ShardedClassifier(), make_loader(data, 4), make_options(), **settings)
        assert_all_close(results, validate(Classifier(make_net()), make_loader(data, 4), **settings))


@register_scenario
def check_reference_follows_the_shards(rank):
    data = make_loader(make_dataset(61), 16)
    model, callback = ShardedClassifier(), make_callback(probes={"new": X})
    trainer = make_trainer(callback, **make_options())
    trainer.validate(model, data, verbose=False)
    trainer.test(model, make_loader(), verbose=False)
    expected = validate(Classifier(make_net()), data, probes={"new": X})["new"]
    for name in ("new", "test"):
        torch.testing.assert_close(callback.results[name].novelty, expected.novelty, atol=1e-3, rtol=0)
    with torch.no_grad():
        model.net[1][0].weight.mul_(2)
    trainer.test(model, make_loader(), verbose=False)
    assert "these weights" in callback.results["test"].info.absent_scores[0]


@register_scenario
def check_sharded_lightning_module(rank):
    model = ShardedClassifier(shard=lambda net: (shard_layers(net), fully_shard(model)))
    assert_results_close(validate(model, None, make_options())["val"], estimate(make_net()))


class NetWithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = make_net()

    def forward(self, x, labels):
        return cross_entropy(self.layers(x), labels)


@register_scenario
def check_loss_inside_the_model(rank):
    def shard(net):
        fully_shard(net.layers[-1])
        fully_shard(net)

    def run_step(module, batch):
        return module.net(*batch)

    results = validate(ShardedClassifier(NetWithLoss(), run_step, shard), make_loader(batch_size=4), make_options())
    assert_all_close(results, validate(Classifier(NetWithLoss(), run_step)))


@register_scenario
def check_loops_of_unequal_length(rank):
    """The Trainer's own steps do not communicate after the first, and the unused head stays sharded."""

    def shard(net):
        fully_shard(model.unused_head)
        fully_shard(net)

    model = ShardedClassifier(step=lambda module, batch: cross_entropy(module.net(batch[0]), batch[1]), shard=shard)
    model.unused_head = nn.Linear(4, 4)
    own_data = Stream(Subset(make_dataset(), range(4, 21) if rank else range(4)))
    results = validate(model, make_loader(own_data, 4), make_options(), pool=X)
    assert results["val"].target.tolist() == make_dataset().tensors[1].tolist()
    torch.testing.assert_close(results["pool"].bald, estimate(make_net()).bald)


@register_scenario
def check_training_is_bit_identical(rank):
    def train(*callbacks, **options):
        model = ShardedClassifier()
        call_seeded(lambda: fit(model, *callbacks, **make_options(max_epochs=2, **options)), rank)
        return model

    for options in ({}, {"val": ()}):
        callback = make_callback(pool=X)
        scored, plain = train(callback, **options), train(**options)
        torch.testing.assert_close(get_local_weights(scored), get_local_weights(plain), rtol=0, atol=0)
        assert scored.losses == plain.losses
        torch.testing.assert_close(callback.results["pool"].bald, estimate(consolidate(scored.net)).bald)


@register_scenario
def check_trained_output_is_primary_while_it_is_gathered(rank):
    """The root, which holds the classifier, stays gathered after a validation step. The regressor does not."""

    class TwoHeads(ShardedClassifier):
        def training_step(self, batch):
            loss = cross_entropy(self.net(batch[0]), batch[1])
            return loss + nn.functional.mse_loss(self.regressor(batch[0]), batch[0])

    def shard(net):
        fully_shard(net)
        fully_shard(model.regressor, reshard_after_forward=True)

    model, callback = TwoHeads(step=TwoHeads.training_step, shard=shard), make_callback()
    model.regressor = call_seeded(lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 4)))
    fit(model, callback, **make_options(num_sanity_val_steps=1, limit_train_batches=1, limit_val_batches=1))
    assert [output.info.task for output in callback.results["val"].outputs.values()] == ["multiclass", "regression"]


@register_scenario
def check_final_weights_are_scored_once(rank):
    class Scaler(L.Callback):
        def on_train_end(self, trainer, module):
            for weight in module.state_dict().values():
                weight.mul_(0.5)

    for name, callbacks, export_count in (("kept", [], 1), ("scaled", [Scaler()], 2)):
        model, callback = ShardedClassifier(), make_callback(export_dir=name)
        fit(model, callback, *callbacks, **make_options())
        assert_results_close(callback.results["val"], estimate(consolidate(model.net)))
        assert rank or len(list(Path(name, "val").iterdir())) == export_count


@register_scenario
def check_fault_on_one_rank_skips_the_dataset(rank):
    def fail_on_pool(module, args):
        if rank and model.current_epoch == 1 and is_pool:
            raise RuntimeError("a bad kernel")

    class Flaky(ShardedClassifier):
        def forward(self, x):
            nonlocal is_pool
            is_pool = bool(x.max() > 500)
            return self.net(x)

        def on_train_epoch_end(self):
            scored.append([f"mcdu/{name}/bald" in self.trainer.callback_metrics for name in ("pool", "val")])

    scored, is_pool, model = [], False, Flaky()
    layer = model.net[1][0]  # it fails while two groups are gathered
    layer.forward = lambda x: fail_on_pool(layer, x) or nn.Linear.forward(layer, x)
    with warnings.catch_warnings(action="ignore"):
        fit(model, make_callback(pool=X + 1000), **make_options(max_epochs=3))
    assert scored == [[True, True], [False, True], [True, True]]


@register_scenario
def check_strict_fault_raises_on_both_ranks(rank):
    with pytest.raises(MCDropoutError, match="id_fn" if rank else "failed on rank 1"):
        validate(ShardedClassifier(), None, make_options(), id_fn=lambda batch: batch[1 + rank * 9])


@register_scenario
def check_functions_with_unequal_data(rank):
    data = make_dataset(40 if rank else 3, seed=rank)
    expected = estimate_uncertainty(make_net(), data, batch_size=4)
    for shard in (
        fully_shard,
        shard_layers,
        shard_as_group,
        partial(shard_layers, shard_placement_fn=shard_columns),
        partial(shard_on_mesh, (2, 1)),
    ):
        net = shard(make_net())
        assert_results_close(estimate_uncertainty(net, data, batch_size=4), expected)
        net(X).sum().backward()
        result = estimate_uncertainty(net, data, batch_size=4)
        assert_results_close(result, expected)
        assert (result.info.path, result.info.fallbacks) == (expected.info.path, expected.info.fallbacks)
    net = shard_layers(make_net())
    torch.testing.assert_close(sample_passes(net, X[rank:], 4 + rank), sample_passes(make_net(), X[rank:], 4 + rank))
    labelled = torch.utils.data.TensorDataset(X, sample_passes(make_net(), X, 1)[0].argmax(1))
    labelled.tensors[1][:3] = (labelled.tensors[1][:3] + 1) % 3
    assert fit_temperature(net, labelled) == pytest.approx(fit_temperature(make_net(), labelled), rel=1e-2)


@register_scenario
def check_mixed_precision(rank):
    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    net = make_net()
    fully_shard(net[1], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    passes = sample_passes(fully_shard(net, mp_policy=policy), X)
    torch.testing.assert_close(passes, sample_passes(make_net().bfloat16(), X.bfloat16()).float(), atol=0.02, rtol=0)
    assert torch.equal(passes, passes.bfloat16().float())


class UnusualNet(nn.Module):
    """It has a recurrent layer, a hook that computes a weight, a stored view of a weight, and a second entry point."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(4, 6, 2, dropout=0.3, batch_first=True)
        self.head = nn.utils.spectral_norm(nn.Linear(6, 3))
        self.projection = nn.Linear(3, 3)
        self.projection.register_forward_pre_hook(lambda module, _: setattr(module, "view", module.weight.detach().T))

    def predict(self, x):
        return self.projection(self.head(self.recurrent(x[:, None])[0][:, 0]))


@register_scenario
def check_unusual_modules(rank):
    def predict(model, batch):
        return model.predict(batch)

    net, plain_net = call_seeded(UnusualNet).eval(), call_seeded(UnusualNet).eval()
    for module in (*net.children(), net):
        fully_shard(module)
    register_fsdp_forward_method(net, "predict")
    with torch.no_grad():
        output = net.predict(X)
    assert_results_close(*(estimate_uncertainty(each, X, 4, forward_fn=predict) for each in (net, plain_net)))
    with torch.no_grad():
        assert torch.equal(net.predict(X), output)


@register_scenario
def check_one_group_is_held_at_a_time(rank):
    class Convolution(nn.Conv2d):
        def forward(self, x):
            references.append(weakref.ref(self.weight))
            held_counts.append(len({id(weight) for each in references if (weight := each()) is not None}))
            return super().forward(x)

    references, held_counts = [], []
    layers = [nn.Sequential(Convolution(16, 16, 3, padding=1), nn.Dropout(0.2)) for _ in range(3)]
    net = shard_layers(nn.Sequential(nn.Identity(), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    result = estimate_uncertainty(net, torch.randn(6 + 9 * rank, 16, 8, 8), 4, batch_size=6)
    assert result.summary["bald"] > 0
    assert max(held_counts) == 1
    assert all(isinstance(weight, DTensor) for weight in net.parameters())


@register_scenario
def check_near_zero_weights_are_found(rank):
    net = make_net()
    nn.init.zeros_(net[1][0].weight)
    nn.init.zeros_(net[2][0].weight[:4])  # the shard of rank 0 alone
    with serve_shards(shard_layers(net)), find_small_weights(ModelAdapter(net, net, None, False)) as small_weights:
        assert list(small_weights) == ["1.0.weight"]


@register_scenario
def check_fault_in_a_function_raises_on_both_ranks(rank):
    net = shard_layers(make_net())
    with pytest.raises((MCDropoutError, RuntimeError), match="shapes cannot" if rank else "failed on rank 1"):
        estimate_uncertainty(net, X[:, :3] if rank else X)
    with pytest.raises(MCDropoutError, match="at least one sample" if rank else "failed on rank 1"):
        sample_passes(net, X[:0] if rank else X)
    torch.testing.assert_close(net.eval()(X), make_net().eval()(X))


def parallelize_tensors(net):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(net[0], mesh["tensor"], ColwiseParallel())
    return mesh


def call_unshard(net):
    net[0].forward = lambda x: net[1].unshard() or nn.Linear.forward(net[0], x)
    shard_layers(net)


@register_scenario
def check_refusals(rank):
    def shard_over_one_rank(net):
        fully_shard(net, mesh=init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "stage"))["data"])

    def add_partition(net):
        net[0].weight.ds_tensor = torch.zeros(1)  # as DeepSpeed does

    def add_legacy_wrapper(net):
        net.append(FullyShardedDataParallel(nn.Linear(3, 3), device_id=torch.device("cpu")))

    for shard, name in (
        (parallelize_tensors, "tensor parallelism"),
        (lambda net: fully_shard(net, mesh=parallelize_tensors(net)["data"]), "tensor parallelism"),
        (shard_over_one_rank, "1 of 2 ranks"),
        (add_partition, "ZeRO stage 3"),
        (add_legacy_wrapper, "FSDP1"),
        (call_unshard, r"`unshard\(\)`"),
    ):
        shard(net := make_net())
        for function, data in ((estimate_uncertainty, X), (sample_passes, X), (fit_temperature, make_dataset())):
            with pytest.raises(MCDropoutError, match=f"does not support .*{name}"):
                function(net, data)
        with pytest.raises(MCDropoutError, match=f"does not support .*{name}"):
            validate(ShardedClassifier(shard=shard), None, make_options())
    with pytest.raises(MCDropoutError, match="a part of a sharded module"):
        sample_passes(fully_shard(make_net())[1], X)
    with pytest.raises(MCDropoutError, match="supported only by"):
        ModelAdapter(fully_shard(make_net()), None, None, False)
    model = ShardedClassifier(shard=shard_over_one_rank)
    model.predict_step = lambda batch: model(batch[0])
    with warnings.catch_warnings(record=True, action="always") as records:
        assert make_trainer(make_callback(), **make_options()).predict(model, make_loader())
    assert rank or any("scores nothing" in str(record.message) for record in records)


def _run_rank(rank, port, directory):
    set_up_rank(port, directory, LOCAL_RANK=rank)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2, timeout=TIMEOUT)
    warnings.filterwarnings("error", "MC dropout skipped the set")
    errors = {}
    for scenario in SCENARIOS:
        try:
            scenario(rank)
            errors[scenario.__name__] = None
        except Exception, pytest.fail.Exception:
            errors[scenario.__name__] = traceback.format_exc()
        Path(f"{rank}.pickle").write_bytes(pickle.dumps(errors))


@pytest.fixture(scope="module")
def errors_by_rank(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    launch_ranks(_run_rank, find_free_port(), directory, count=2)
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario_passes_on_both_ranks(name, errors_by_rank):
    for errors in errors_by_rank:
        assert errors[name] is None, errors[name]
