"""The Lightning callback, whose hooks delegate to a ``Schedule``."""

import os
from collections.abc import Callable, Mapping
from typing import Any, override

from lightning_mcdu.active import Acquisition
from lightning_mcdu.data.opening import Data
from lightning_mcdu.errors import check_count
from lightning_mcdu.functional.heads import Head
from lightning_mcdu.result import UncertaintyResult
from lightning_mcdu.sampling.discovery.selection import Layers
from lightning_mcdu.sampling.sampler import MaskKind
from lightning_mcdu.scoring.settings import DEFAULT_SEED, Settings, TaskNames, check_name
from lightning_mcdu.tasks.base import ClassNames, Reduction
from lightning_mcdu.trainer import checks, internals, pools
from lightning_mcdu.trainer.namespaces import Callback, LightningModule, Trainer
from lightning_mcdu.trainer.publishing import Publisher
from lightning_mcdu.trainer.schedule import Schedule
from lightning_mcdu.trainer.state import CallbackState


class MCDropoutUncertaintyCallback(Callback):
    """Score validation, test and predict data with MC dropout, and log and export the results.

    The prediction and the target are those that the module's own step passes to its loss or metric.

    Args:
        num_passes: The number of stochastic forward passes for each sample.
        temperature: Logits become ``softmax(z / T)``; probabilities become ``p ** (1 / T)``, renormalised.
        head: "logits", "probs" or "log_probs". ``None``: inferred from the loss, or from the last operation.
        task: "multiclass", "binary", "multilabel", "segmentation", "tokens", "regression" or "detection", or a mapping
            from output names to tasks. ``None``: inferred from the loss or metric.
        reduction: "mean", "max" or "sum": how the scores of a sample's labels, pixels, tokens or boxes are combined.
        top_k: The length of the queue of most uncertain samples. With 0, no thumbnails or texts are stored.
        num_picks: The number of samples to pick for labelling; ``None`` for ``top_k``.
        acquisition: The rule for the pool's picks: a name, or a function from a result to a priority for each sample.
            ``None``: "coverage", or a rule based on BALD with ``adaptive=True`` or without embeddings. For a detector,
            "total_entropy".
        adaptive: Whether to give fewer passes to the pool's samples that cannot be picked. With 30 passes, all samples
            get 4, 15% get 16, and 3% get 90. Most scores are then imprecise, so the summary has no means.
        seed: The seed of the masks, subsets and picks.
        max_samples: The size of a random subset of each dataset, which changes in each round only for the pool. Of a
            stream, each rank scores its first ``max_samples`` samples.
        batch_size: The batch size for data without a loader. ``None``: that of the validation loader, or else 32, or
            256 for a tensor of short rows.
        layers: The stochastic layers to enable: module types, or name patterns with ``*`` and ``?``. ``None``: those
            that were in train mode in any training step since the last validation.
        add_dropout: The rate of dropout to insert before the last layer with weights, or before a detector's
            heads, in the passes only.
        masks: "per_sample", "shared" by all samples, or "native" for torch's kernels. ``None``: chosen by the device.
        keep_predictions: Whether to keep the mean probabilities or, for segmentation and tokens, full-size maps.
        ignore_index: The target value that marks a missing label. ``None``: that of the loss or metric, or else -100.
        class_names: The names for the report: a list, or a mapping from class indices such as ``config.id2label``.
        forward_fn: ``(model, batch) -> predictions``, or a mapping of them by output name. It replaces the step.
        target_fn: ``batch -> labels``, or a mapping of them by output name. A probe may lack the keys that it reads.
        id_fn: ``batch -> ids``, such as file names or integers, or ``None`` for a dataset without ids.
        preview_fn: ``batch -> texts``, shown beside the ids. ``None``: the longest list of strings in the batch.
        pool: Unlabelled data to pick from: a tensor, a ``Dataset``, a list of samples, a ``DataLoader``, or a function
            that returns one. ``None``: the ``pool_dataloader()`` of the datamodule or module, if it has one.
        probes: Further datasets by name, of the same types as ``pool``. Each is compared with the validation data,
            except one named "train".
        every_n_epochs: The interval between scored epochs of ``fit``. The final weights are always scored.
        name: The prefix of the logged keys. Two instances of the callback need different names.
        export_dir: A path or fsspec URL for the exports. ``None``: ``name`` in the run's log directory.

    Attributes:
        results: Each set's latest result, by its name: "val", "test", "predict", "pool" or a probe's key.

    Raises:
        MCDropoutError: If a keyword has an invalid value.
        TypeError: If ``pool``, ``probes`` or one of the functions has the wrong type.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> class Classifier(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 3))
        ...
        ...     def validation_step(self, batch):
        ...         return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        >>> data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(3, (64,)))
        >>> callback = MCDropoutUncertaintyCallback(pool=torch.randn(100, 4), num_picks=5, export_dir="memory://mcdu")
        >>> trainer = L.Trainer(callbacks=[callback], logger=False, enable_progress_bar=False)
        >>> [metrics] = trainer.validate(Classifier(), torch.utils.data.DataLoader(data, 32), verbose=False)
        >>> metrics["mcdu/val/num_samples"], callback.results["pool"].picks.shape
        (64.0, torch.Size([5]))
    """

    def __init__(
        self,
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
        pool: Data | None = None,
        probes: Mapping[str, Data] | None = None,
        every_n_epochs: int = 1,
        name: str = "mcdu",
        export_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.settings = Settings(
            num_passes=num_passes,
            temperature=temperature,
            head=head,
            task=task,
            reduction=reduction,
            top_k=top_k,
            num_picks=num_picks,
            acquisition=acquisition,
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
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self.name = check_name("name", name)
        self.export_dir = None if export_dir is None else os.fspath(export_dir)
        self.pool = pool
        self.probes = pools.check_datasets(pool, probes)
        self.results: dict[str, UncertaintyResult] = {}
        self._state = self._make_state()
        self._schedule: Schedule | None = None

    def _make_state(self) -> CallbackState:
        return CallbackState(pools.PoolFinder(self.pool, self.settings.seed), self.results)

    @property
    @override
    def state_key(self) -> str:
        return f"MCDropoutUncertaintyCallback{{'name': {self.name!r}}}"

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.load_state_dict(state_dict)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # a checkpoint is loaded after this hook
            self._state = self._make_state()
        self._state.attach(pl_module)
        publisher = Publisher(trainer, self.name, self.export_dir)
        self._schedule = Schedule(trainer, self.settings, self._state, publisher, self.probes, self.every_n_epochs)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checks.check_monitors(trainer, self.name, self.every_n_epochs)
        self._get_schedule().start_fit()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().start_training_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._get_schedule().before_training_step(batch)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        self._get_schedule().run_trial()

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._get_schedule().after_training_step()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().end_training_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().end_training()

    @override
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().start_loop("val")

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._get_schedule().before_step(dataloader_idx)

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._get_schedule().after_step(dataloader_idx)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().end_loop()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().write_to_loggers()

    @override
    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().start_loop("test")

    @override
    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_schedule().start_loop("predict")

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
        internals.restore_modes(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._schedule:
            self._schedule.close()
        self._schedule = None

    def _get_schedule(self) -> Schedule:
        assert self._schedule, "Lightning calls `setup` before any other hook."
        return self._schedule

    def __getstate__(self) -> dict[str, Any]:
        """Omit the schedule, which holds the Trainer, from copies and pickles."""
        return vars(self) | {"_schedule": None}
