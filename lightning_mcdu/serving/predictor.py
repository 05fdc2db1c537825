"""The module that serves a model with its masks and its calibration."""

import glob
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, override

import torch
from torch import Tensor, nn

from lightning_mcdu import rng
from lightning_mcdu.batch_tree import map_leaves, select_rows
from lightning_mcdu.data.batches import AmbiguousBatchError, describe_batch
from lightning_mcdu.data.opening import Data
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.sampling.adapter import get_model_device
from lightning_mcdu.sampling.discovery.selection import Layers, find_matching_modules, get_frozen_modules
from lightning_mcdu.sampling.noise.interception import get_named_modules
from lightning_mcdu.scoring.evaluator import select_rank_share
from lightning_mcdu.scoring.settings import DEFAULT_SEED, Settings
from lightning_mcdu.scoring.standalone import check_model, open_dataset
from lightning_mcdu.serving.arguments import Arguments, declare_keywords, get_forward_signature
from lightning_mcdu.serving.calibration import Guarantees, fit_calibration
from lightning_mcdu.serving.engine import Engine, is_being_exported
from lightning_mcdu.serving.outputs import Calibration, compute_outputs
from lightning_mcdu.serving.passes import Passes, are_close, count_request_samples
from lightning_mcdu.serving.reading import DETECTOR_MESSAGE, UNSUPPORTED_TASK_HINT, OutputKey

FORMAT_VERSION = 1
_STORED_SETTINGS = ("num_passes", "task", "head", "temperature", "seed", "add_dropout")
_SERVED_TASKS = (None, "multiclass", "binary", "regression")
_EXAMPLE_SAMPLE_COUNT = 4
_MAX_BYTES = 2**32


class MCDropoutPredictor(nn.Module):
    """A model with fixed dropout masks and a calibration, for serving.

    Each pass is one sub-network for all samples, so an input gets one answer in any row of any batch, from any thread
    and in any process. The model's mode flags and the random generators do not affect it, and are left as they are.

    Args:
        model: Any module. It is shared and not copied: calibrate again if its weights change.
        num_passes: The number of stochastic passes.
        task: ``None`` means multiclass or binary, by the shape of the output.
        output: For a model with several outputs, the key, attribute or index of the one to serve.
        head: Whether the output holds "logits", "probs" or "log_probs". ``None``: detect it.
        seed: It fixes the masks.
        layers: Name patterns or types of the stochastic layers to enable.
        add_dropout: The rate of dropout to add before the last layer, for a model without any.

    Raises:
        MCDropoutError: If a keyword is invalid.
        TypeError: If ``model`` is not a module.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 1))
        >>> inputs = torch.randn(200, 4)
        >>> held_out = torch.utils.data.TensorDataset(inputs, inputs.sum(1))
        >>> predictor = MCDropoutPredictor(model, task="regression").calibrate(held_out, coverage=0.9)
        >>> list(predictor(torch.randn(1, 4)))
        ['pred', 'epistemic_variance', 'novelty', 'lower', 'upper']
    """

    def __init__(
        self,
        model: nn.Module,
        num_passes: int = 30,
        *,
        task: Literal["multiclass", "binary", "regression"] | None = None,
        output: str | int | None = None,
        head: Head | None = None,
        seed: int = DEFAULT_SEED,
        layers: Layers | None = None,
        add_dropout: float | None = None,
    ) -> None:
        super().__init__()
        check_model(model)
        if task not in _SERVED_TASKS:
            raise MCDropoutError(f"`task` must be one of {_SERVED_TASKS}; got {task!r}. {UNSUPPORTED_TASK_HINT}")
        if not isinstance(output, str | int | None):
            raise MCDropoutError(f"`output` must be a string, an integer or None; got {output!r}.")
        self.model = model
        self._settings = Settings(
            num_passes=num_passes, task=task, head=head, seed=seed, layers=layers, add_dropout=add_dropout
        )
        self._output_key: OutputKey = output
        self._frozen = get_frozen_modules(model)
        self._engine: Engine | None = None
        self._calibration: Calibration = {}
        self._pending_state: Mapping[str, Any] | None = None  # between `set_extra_state` and the model's weights
        self.register_load_state_dict_post_hook(_restore_pending_state)  # type: ignore[no-untyped-call]
        self._adopt_model_signature()

    @property
    def temperature(self) -> float:
        """The temperature that ``calibrate`` fitted, or 1."""
        return self._settings.temperature

    @override
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Predict a batch, given as the model's arguments.

        Returns:
            For a classifier ``pred``, ``probs``, ``predictive_entropy`` and ``bald``; after ``calibrate`` also
            ``novelty``, ``error_prob``, the boolean ``prediction_set`` ``[batch, classes]`` and, with ``max_error``,
            ``is_accepted``. For regression ``pred`` and ``epistemic_variance``; after ``calibrate`` also ``novelty``,
            ``lower`` and ``upper``.

        Raises:
            MCDropoutError: If the model's noise cannot be fixed by masks or, in ``torch.export``, cannot be traced.
        """
        arguments: dict[int | str, Any] = dict(enumerate(args))
        arguments.update(kwargs)
        engine = self._engine or self._prepare_once(arguments)
        with torch.no_grad():
            return compute_outputs(engine.task, engine(arguments), self._calibration)

    def calibrate(
        self,
        data: Data,
        coverage: float = 0.9,
        max_error: float | None = None,
        *,
        confidence: float = 0.95,
        per_class: bool = False,
        batch_size: int | None = None,
        max_samples: int | None = None,
        ignore_index: int | None = None,
        target_fn: Callable[[Any], Any] | None = None,
    ) -> Self:
        """Fit the temperature, ``novelty``, ``error_prob``, the conformal quantile and the threshold for abstaining.

        A random third of the samples, at least 50 and at most 4,096, fits the temperature, the scores and the shape of
        the intervals. The others set the thresholds. With fewer than ten errors to fit on, ``error_prob`` is one minus
        the confidence. A prediction set has the classes whose probability exceeds a threshold, where ``pred`` counts as
        ``1 - error_prob``. An interval's width grows with the power of the variance that makes the intervals narrowest.

        The keywords not listed here are those of :func:`~lightning_mcdu.estimate_uncertainty`.

        Args:
            data: Labelled samples, drawn like the requests, that influenced neither the weights nor their selection.
            coverage: The minimum probability that a prediction set or an interval contains the target.
            max_error: The maximum error rate among the predictions with ``is_accepted``.
            confidence: The guarantee of ``max_error`` fails with a probability of at most ``1 - confidence``.
            per_class: Whether ``coverage`` must hold for the samples of each class, and not only on average.

        Returns:
            This predictor.

        Raises:
            MCDropoutError: If an argument is invalid, or the samples are too few. The predictor is then unchanged.
        """
        guarantees = Guarantees(coverage, max_error, confidence, per_class)
        guarantees.check(self._settings.default_task)
        settings = replace(self._settings, temperature=1.0)
        data_settings = replace(
            settings, batch_size=batch_size, max_samples=max_samples, ignore_index=ignore_index, target_fn=target_fn
        )
        engine = self._engine
        parts = []
        targets = []
        byte_count = 0
        with rng.LOCK, torch.inference_mode(False), torch.no_grad():
            if engine and engine.may_be_stale(self.model):
                engine = Engine(self.model, engine.example, settings, self._frozen, self._output_key)
            for arguments, target in _load_labelled_batches(self.model, data, data_settings):
                if engine is None:
                    engine = Engine(self.model, _select_example(arguments), settings, self._frozen, self._output_key)
                parts.append(Passes(*(tensor.cpu() for tensor in engine(arguments))))
                targets.append(target.to("cpu", copy=True))
                byte_count += parts[-1].outputs.nbytes
                if byte_count > _MAX_BYTES:
                    raise MCDropoutError("The outputs of the passes exceed 4 GB. Pass `max_samples`.")
            guarantees.check_sample_count(sum(map(len, targets)))
            assert engine
            task = replace(data_settings.default_task, head=engine.task.head)
            task, calibration = fit_calibration(task, Passes.concatenate(parts), torch.cat(targets), guarantees)
            engine.task = task
            self._settings = replace(settings, temperature=task.temperature)
            self._set_engine(engine)
            self._set_calibration(calibration)
        return self

    def prepare(self, *args: Any, **kwargs: Any) -> Self:
        """Trace the passes for requests like this one, of any batch size. The calibration stays as it is.

        The first batch of ``calibrate``, or else the first request, is traced by default. Requests of other shapes get
        the same answers, but run one at a time and cannot be exported or compiled.

        Returns:
            This predictor.
        """
        self._set_example(_select_example(dict(enumerate(args)) | kwargs))
        return self

    @override
    def get_extra_state(self) -> dict[str, Any]:
        """Return everything but the model's weights, as tensors and plain values."""
        state: dict[str, Any] = {"format_version": FORMAT_VERSION, "frozen": self._frozen, "output": self._output_key}
        state["settings"] = {name: getattr(self._settings, name) for name in _STORED_SETTINGS}
        state["calibration"] = dict(self._calibration)
        if engine := self._engine:
            state |= {"example": engine.example, "example_outputs": engine.example_outputs}
            state["device_type"] = engine.example_outputs.device.type
        state["settings"]["layers"] = self._list_layer_patterns()
        return state

    @override
    def set_extra_state(self, state: Any) -> None:
        """Accept the result of ``get_extra_state``. It takes effect once the model's weights are loaded."""
        version = state.get("format_version") if isinstance(state, Mapping) else None
        if version != FORMAT_VERSION:
            raise MCDropoutError(
                f"The predictor's state has the format version {version!r}, but this release of lightning-mcdu reads "
                f"version {FORMAT_VERSION}. Upgrade it, or calibrate again."
            )
        self._pending_state = state

    def __getstate__(self) -> dict[str, Any]:
        attributes: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del attributes["forward"]
        modules = {name: module for name, module in self._modules.items() if name != "_engine"}
        return attributes | {"_modules": modules, "_engine": None, "_pending_state": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt_model_signature()
        _restore_pending_state(self)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the model, and trace it again if that changed it. The calibration keeps its precision."""

        def get_types() -> list[object]:
            return [(tensor.device, tensor.dtype) for tensor in (*self.model.parameters(), *self.model.buffers())]

        previous_types = get_types()
        self.model._apply(fn, recurse)
        if self._engine and get_types() != previous_types:
            self._set_example(_map_tensors(self._engine.example, fn))
            self._set_calibration(self._calibration)
        return self

    def _list_layer_patterns(self) -> list[str] | None:
        """Return ``layers`` with names in place of types, which ``weights_only=True`` would not load."""
        if not (patterns := self._settings.layer_patterns):
            return None
        modules = get_named_modules(self.model)
        # A name that matches no stochastic layer is an error, whereas a type may match some such modules.
        stochastic_modules = self._engine.stochastic_modules if self._engine else modules
        names = [pattern for pattern in patterns if isinstance(pattern, str)]
        for pattern in patterns:
            if not isinstance(pattern, str):
                names += map(
                    glob.escape, sorted(find_matching_modules(modules, pattern).intersection(stochastic_modules))
                )
        return names

    def _adopt_model_signature(self) -> None:
        """Give ``forward`` the model's parameters, to which ``torch.export`` matches its ``dynamic_shapes``."""
        example = self._engine.example if self._engine else {}
        forward = partial(type(self).forward, self)
        vars(forward)["__signature__"] = declare_keywords(get_forward_signature(self.model), example)
        vars(self)["forward"] = forward

    def _prepare_once(self, arguments: Arguments) -> Engine:
        if torch.compiler.is_dynamo_compiling() or is_being_exported(arguments):
            raise MCDropoutError("Call `calibrate` or `prepare` before you export or compile the predictor.")
        with rng.LOCK:
            return self._engine or self._set_example(_select_example(arguments))

    def _set_example(self, example: Arguments) -> Engine:
        engine = Engine(self.model, example, self._settings, self._frozen, self._output_key)
        self._set_engine(engine)
        return engine

    def _set_engine(self, engine: Engine | None) -> None:
        self._engine = engine
        self._adopt_model_signature()

    def _set_calibration(self, calibration: Calibration) -> None:
        device = get_model_device(self.model)
        # A view would save its whole base tensor, and `torch.export.save` warns about it.
        self._calibration = {name: tensor.to(device, copy=True) for name, tensor in calibration.items()}


def _restore_pending_state(predictor: MCDropoutPredictor, _: object = None) -> None:
    """Apply the state of ``set_extra_state``, and verify that the passes are those that it was calibrated on."""
    state = predictor._pending_state
    predictor._pending_state = None
    if state is None:
        return
    model = predictor.model
    device = get_model_device(model)
    settings = Settings(**state["settings"])
    output_key = state.get("output")
    engine = None
    if "example" in state:
        example = _map_tensors(state["example"], lambda each: each.to(device))
        engine = Engine(model, example, settings, state["frozen"], output_key)
        expected = state["example_outputs"].to(device)
        if not are_close(model, engine.example_outputs, expected, state["device_type"] == device.type):
            raise MCDropoutError(
                "The model's passes differ from those that the state was saved with, so its calibration does not "
                "apply. Build the model with the same code, dropout rates and module names, or calibrate again."
            )
    predictor._settings = settings
    predictor._frozen = state["frozen"]
    predictor._output_key = output_key
    predictor._set_engine(engine)
    predictor._set_calibration(state["calibration"])


def _map_tensors(arguments: Arguments, function: Callable[[Tensor], Tensor]) -> Arguments:
    mapped: Arguments = map_leaves(arguments, lambda _, leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)
    return mapped


def _select_example(arguments: Arguments) -> Arguments:
    size = count_request_samples(arguments)
    with torch.inference_mode(False):
        example = select_rows(arguments, size, range(min(size, _EXAMPLE_SAMPLE_COUNT)))
        return _map_tensors(example, Tensor.detach)


def _load_labelled_batches(model: nn.Module, data: Data, settings: Settings) -> Iterator[tuple[Arguments, Tensor]]:
    """Yield the model's arguments and the target of each batch. The user's random generators do not advance."""
    prediction_fn, config = open_dataset(model, data, settings, None, shows_progress=True)
    source = select_rank_share(config.shards, config.ranks, settings.max_samples, settings.seed)
    sample_count = 0
    with (
        rng.preserve_rng(source.rng_owners, settings.seed, config.device),
        config.progress_bar("MC dropout calibration", source.num_batches) as advance,
    ):
        for positions, batch in source.load():
            size = None if positions is None else len(positions)
            try:
                prepared = prediction_fn.prepare(config.transfer_batch(batch), size, "expected", None)
            except AmbiguousBatchError:
                raise MCDropoutError(
                    f"Cannot tell the model's inputs in {describe_batch(batch)}. Pass `target_fn`, and batches that "
                    "are (inputs, target) or mappings with the parameter names of `forward` as keys."
                ) from None
            if isinstance(prepared.inputs, list):  # one entry for each image
                raise MCDropoutError(DETECTOR_MESSAGE)
            if not prepared.targets:
                raise MCDropoutError(f"`data` needs labels, but {describe_batch(batch)} has none. Pass `target_fn`.")
            yield prepared.inputs, next(iter(prepared.targets.values()))
            advance(1)
            sample_count += prepared.size
            if settings.max_samples and sample_count >= settings.max_samples:
                break
