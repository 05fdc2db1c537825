"""Checks for Trainer configurations that would give wrong numbers or hang."""

from collections.abc import Iterator

from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.sampling.sharded.checks import get_unsupported_sharding_reason
from lightning_mcdu.trainer import internals
from lightning_mcdu.trainer.namespaces import Trainer, get_classes

_UNSUPPORTED_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy")


def has_validation_loop(trainer: Trainer) -> bool:
    """Return whether ``fit`` validates. The loop's batches are not counted before it first runs."""
    return bool(trainer.enable_validation and (not trainer.num_val_batches or sum(trainer.num_val_batches)))


def get_unsupported_reason(trainer: Trainer) -> str | None:
    """Return why ``trainer`` is unsupported, if it is. Each rank must be able to call the model on its own."""
    if isinstance(trainer.strategy, get_classes("strategies", *_UNSUPPORTED_STRATEGIES)):
        return (
            f"MCDropoutUncertaintyCallback does not support {type(trainer.strategy).__name__}: its forward calls must "
            "be synchronised on all ranks, and ranks score different numbers of samples. Use DDP or `fully_shard` with "
            "ModelParallelStrategy, or run `estimate_uncertainty` on a consolidated checkpoint."
        )
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    if trainer.world_size > 1 and any(getattr(owner, flag, False) for owner in internals.get_data_hook_owners(trainer)):
        return (
            f"MCDropoutUncertaintyCallback does not support `{flag}`: a rank without batches skips the hook in which "
            "the others wait for its scores. Disable it; Lightning's padding is not counted twice."
        )
    return get_unsupported_sharding_reason(trainer.lightning_module)


def find_monitored_keys(trainer: Trainer, name: str) -> Iterator[str]:
    """Yield the keys with the prefix ``name`` that a callback or a learning-rate scheduler monitors."""
    for owner in (*internals.get_callbacks(trainer), *trainer.lr_scheduler_configs):
        key = getattr(owner, "monitor", None)
        if isinstance(key, str) and key.startswith(f"{name}/"):
            yield key


def check_monitors(trainer: Trainer, name: str, every_n_epochs: int) -> None:
    """Raise if a monitor would see a missing or stale value in an epoch that is not scored."""
    key = next(find_monitored_keys(trainer, name), None)
    if key and every_n_epochs > 1:
        raise MCDropoutError(
            f"{key!r} is monitored, so it must be fresh at each validation, but every_n_epochs={every_n_epochs}. Use "
            "every_n_epochs=1, with the Trainer's `check_val_every_n_epoch` to validate less often."
        )
