"""MC dropout on any ``nn.Module``, without a Trainer."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mcdu import rng
from lightning_mcdu.active import Acquisition
from lightning_mcdu.active.pool import add_validation_scores
from lightning_mcdu.batch_tree import KeyPath, count_samples, get_by_path, map_leaves
from lightning_mcdu.data.opening import Data, open_source
from lightning_mcdu.data.sharding import Shards
from lightning_mcdu.errors import MCDropoutError, check_choice, check_count
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.functional.reference import MAX_FIT_COUNT
from lightning_mcdu.record import RunInfo
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.sampling.adapter import ModelAdapter
from lightning_mcdu.sampling.discovery.selection import Layers, get_frozen_modules, parse_layers
from lightning_mcdu.sampling.layer_embeddings import LayerEmbedder
from lightning_mcdu.sampling.sampler import MaskKind, Sampler, SamplingOptions
from lightning_mcdu.sampling.sharded.scope import serve_shards
from lightning_mcdu.scoring.evaluator import Evaluator, EvaluatorConfig
from lightning_mcdu.scoring.forward import ForwardPrediction
from lightning_mcdu.scoring.messages import NO_STOCHASTIC_LAYERS
from lightning_mcdu.scoring.pool import PoolEvaluator, compute_validation_probabilities
from lightning_mcdu.scoring.prediction import CallOptions, PredictionFn
from lightning_mcdu.scoring.reference import ReferenceConsumer
from lightning_mcdu.scoring.reference_holder import ReferenceHolder
from lightning_mcdu.scoring.settings import DEFAULT_SEED, Settings, TaskNames
from lightning_mcdu.scoring.standalone import check_model, open_dataset
from lightning_mcdu.tasks.base import ClassNames, Reduction, read_output


def estimate_uncertainty(
    model: nn.Module,
    data: Data,
    num_passes: int = 30,
    *,
    temperature: float = 1.0,
    head: Head | None = None,
    task: TaskNames | None = None,
    reduction: Reduction = "mean",
    top_k: int = 10,
    num_picks: int | None = None,
    acquisition: Acquisition | None = None,
    adaptive: bool = False,
    seed: int = DEFAULT_SEED,
    max_samples: int | None = None,
    batch_size: int | None = None,
    layers: Layers | None = None,
    add_dropout: float | None = None,
    masks: MaskKind | None = None,
    keep_predictions: bool = False,
    ignore_index: int | None = None,
    class_names: ClassNames | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    target_fn: Callable[[Any], Any] | None = None,
    id_fn: Callable[[Any], Any] | None = None,
    preview_fn: Callable[[Any], Any] | None = None,
    labelled: Data | None = None,
    validation: Data | None = None,
    progress: bool = True,
) -> UncertaintyResult:
    """Score ``data`` once. The model and the random state are left as they were.

    The keywords not listed here are those of :class:`~lightning_mcdu.MCDropoutUncertaintyCallback`.

    Args:
        model: Any module. Batches are moved to its device.
        data: A tensor of inputs, a ``Dataset``, a list of samples, or an iterable of batches such as a ``DataLoader``.
        acquisition: With a rule, ``data`` is a pool, whose labels are not read. Without, the picks are the queue.
        labelled: For ``acquisition="coverage"``: the labelled samples, unless ``data`` is from an ``ActivePool``.
        validation: Samples like those that the model is to predict, and not trained on. They are the reference for
            ``novelty`` and, with labels, ``error_prob``, and the inputs for ``acquisition="epig"``. If it is ``data``
            itself, each sample is scored against the others.
        progress: Whether to show a bar, in a terminal or notebook, when scoring takes a while.

    Returns:
        The result of the primary output. Its ``outputs`` has all of them.

    Raises:
        MCDropoutError: If a keyword is invalid, or the batches, outputs or labels cannot be scored.
        TypeError: If ``model`` or ``data`` has the wrong type.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 3))
        >>> result = estimate_uncertainty(model, torch.randn(100, 4), top_k=5)
        >>> result.bald.shape, result.queue.shape
        (torch.Size([100]), torch.Size([5]))
    """
    settings = Settings(
        num_passes=num_passes,
        temperature=temperature,
        head=head,
        task=task,
        reduction=reduction,
        top_k=top_k,
        num_picks=num_picks,
        acquisition="bald" if acquisition is None else acquisition,
        adaptive=adaptive,
        seed=seed,
        max_samples=max_samples,
        batch_size=batch_size,
        layers=layers,
        add_dropout=add_dropout,
        masks=masks,
        keep_predictions=keep_predictions,
        ignore_index=ignore_index,
        class_names=class_names,
        forward_fn=forward_fn,
        target_fn=target_fn,
        id_fn=id_fn,
        preview_fn=preview_fn,
    )
    if settings.find_rule().needs.validation and validation is None:
        raise MCDropoutError("acquisition='epig' needs `validation`: inputs like those that the model is to predict.")
    with rng.LOCK, serve_shards(model):  # another thread's passes would change the mode flags that are read here
        prediction_fn, config = open_dataset(model, data, settings, None if acquisition is None else "pool", progress)
        is_pool = adaptive or acquisition is not None
        validation_result = None
        if validation is not None:
            holder = ReferenceHolder()
            is_own_reference = validation is data and not is_pool
            if not is_own_reference:
                validation_result = _fit_reference(model, validation, config, holder)
            consumer = ReferenceConsumer(holder, model, settings, LayerEmbedder(), fits_reference=is_own_reference)
            config = replace(config, reference_consumer=consumer)
        if is_pool:
            evaluator: Evaluator = _make_pool_evaluator(prediction_fn, config, labelled, validation)
        else:
            evaluator = Evaluator(prediction_fn, config)
        evaluator.evaluate()
        evaluator.finish()
        result = evaluator.compute()
    for message in evaluator.list_warnings(result):
        warnings.warn(message, stacklevel=2)
    return result if validation_result is None else add_validation_scores(result, validation_result)


def _fit_reference(
    model: nn.Module, validation: Data, data_config: EvaluatorConfig, holder: ReferenceHolder
) -> UncertaintyResult:
    """Score as many samples of ``validation`` as a reference can use, and store that reference in ``holder``."""
    settings = replace(data_config.settings, max_samples=MAX_FIT_COUNT, keep_predictions=False, preview_fn=None)
    source = open_source(validation, settings.batch_size, settings.seed, data_config.shards.source)
    config = replace(
        data_config,
        shards=Shards.from_source(source),
        settings=settings,
        info=RunInfo(role="probe"),  # whose labels are optional
        open_maps=None,
        reference_consumer=ReferenceConsumer(holder, model, settings, LayerEmbedder(), fits_reference=True),
    )
    evaluator = Evaluator(ForwardPrediction(model, settings, CallOptions()), config)
    try:
        evaluator.evaluate()
        evaluator.finish()
        return evaluator.compute()
    except MCDropoutError as error:
        error.args = (f"In `validation`: {error}",)
        raise


def _make_pool_evaluator(
    prediction_fn: PredictionFn, config: EvaluatorConfig, labelled: Data | None, validation: Data | None
) -> PoolEvaluator:
    settings = config.settings
    source = config.shards.source
    needs = settings.find_rule().needs

    def open_like_pool(data: Data) -> Shards:
        return Shards.from_source(open_source(data, settings.batch_size, settings.seed, source))

    if needs.validation and validation is not None:
        validation_probs = compute_validation_probabilities(prediction_fn, config, open_like_pool(validation))
        return PoolEvaluator(prediction_fn, config, validation_probs)
    if labelled is None and source.pool and source.data is source.pool.unlabelled:
        labelled = source.pool.labelled_for_scoring
    if needs.embeddings and labelled is not None:
        return PoolEvaluator(prediction_fn, config, labelled=open_like_pool(labelled))
    return PoolEvaluator(prediction_fn, config)


def sample_passes(
    model: nn.Module,
    inputs: Any,
    num_passes: int = 30,
    *,
    seed: int = DEFAULT_SEED,
    layers: Layers | None = None,
    masks: MaskKind | None = None,
) -> Any:
    """Return the outputs of stochastic passes over one batch.

    Args:
        model: It returns a tensor, an object or mapping with ``logits``, or a tuple or mapping of tensors.
        inputs: A tensor, a tuple of arguments or a mapping of keyword arguments, on the model's device.
        num_passes: The number of stochastic passes.
        seed: With a sample's row in the batch, it fixes that sample's masks. For independent masks in several batches,
            pass another seed for each.
        layers: Name patterns or types of the stochastic layers to switch on.
        masks: "shared" gives all samples the same masks, so that an input gets one answer in any row of any batch.

    Returns:
        ``[passes, batch, ...]``. For a tuple or a mapping without ``logits``, a tuple or dict of such tensors.

    Raises:
        MCDropoutError: If a keyword is invalid, ``inputs`` has no samples, or the output has no tensor.
        TypeError: If ``model`` is not a module.

    Example:
        >>> sample_passes(nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3)), torch.randn(8, 4)).shape
        torch.Size([30, 8, 3])
    """
    check_model(model)
    num_passes = check_count("num_passes", num_passes)
    seed = check_count("seed", seed, 0)
    check_choice("masks", masks, (None, *get_args(MaskKind)))
    with rng.LOCK, serve_shards(model):
        size = count_samples(inputs)
        if not size:
            raise MCDropoutError(f"`inputs` must hold a tensor of at least one sample; got {inputs!r:.80}.")
        options = SamplingOptions(seed, parse_layers(layers), get_frozen_modules(model), masks)
        adapter = ModelAdapter(model, partial(_call_model, model), "raw", is_volatile=False)
        sampler = Sampler(adapter, inputs, size, options)
        with sampler.run_passes(inputs, np.arange(size), num_passes) as pass_blocks:
            blocks = [_concatenate_trees(list(chunks), 0) for _, chunks in pass_blocks]
    if not sampler.describe(RunInfo()).sites:
        warnings.warn(NO_STOCHASTIC_LAYERS, stacklevel=2)
    return blocks[0] if len(blocks) == 1 else _concatenate_trees(blocks, 1)


def _call_model(model: nn.Module, inputs: Any) -> Any:
    """Return the model's output as a tensor, or as a tuple or dict of tensors."""
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if type(inputs) in (tuple, list) else model(inputs)
    if type(output) in (tuple, list) and all(isinstance(part, Tensor) for part in output):
        return tuple(output)
    if isinstance(output, Mapping) and "logits" not in output:
        return dict(output)
    return read_output(output)


def _concatenate_trees(trees: list[Any], dim: int) -> Any:
    def concatenate_leaf(path: KeyPath, leaf: Tensor | None) -> Tensor | None:
        return None if leaf is None else torch.cat([get_by_path(tree, path) for tree in trees], dim)

    return map_leaves(trees[0], concatenate_leaf)
