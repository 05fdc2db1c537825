"""Finding the layers that cache a dropout mask between calls, which would make all passes identical."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_mcdu.sampling.discovery.flag_trials import Flags, FlagTrials, can_set_flag
from lightning_mcdu.sampling.discovery.tracing import Attribute, Trace, find_held_tensors
from lightning_mcdu.sampling.noise.interception import NoiseConfig
from lightning_mcdu.sampling.source_code import is_torch_layer


def find_cached_masks(trials: FlagTrials, surveyed_flags: Flags) -> frozenset[Attribute]:
    """Return the attributes that, once cleared, each call fills with a new random mask.

    Args:
        trials: The model and its trial batch.
        surveyed_flags: All flags under which the model can be called.
    """
    modules = trials.adapter.modules
    custom_modules = {name: module for name, module in modules.items() if not is_torch_layer(module)}
    candidates = {
        key for key, (tensor, *_) in find_held_tensors(custom_modules).items() if _is_mask(tensor) and tensor.any()
    }
    for trace in (trials.base_trace, trials.trace_flags(surveyed_flags)):  # a call may fill an attribute that is empty
        candidates.update(_get_stored_masks(trace))
    groups: defaultdict[object, set[Attribute]] = defaultdict(set)  # one trial serves all modules of a class
    for name, attribute in candidates:
        if name in custom_modules:
            groups[type(modules[name]), attribute].add((name, attribute))
    return frozenset().union(*(_find_redrawn_masks(trials, frozenset(group)) for group in groups.values()))


def _find_redrawn_masks(trials: FlagTrials, attributes: frozenset[Attribute]) -> frozenset[Attribute]:
    """Clear ``attributes``, and return those that are refilled with masks, if two passes store different ones."""
    owners = frozenset(name for name, _ in attributes if can_set_flag(trials.adapter.modules[name]))
    for flags in dict.fromkeys((frozenset(), owners)):
        noise_config = NoiseConfig(flags, cleared=attributes)
        first_masks = _get_stored_masks(trials.run_pass(noise_config, 0))
        refilled = attributes.intersection(first_masks)
        if not refilled:
            continue
        second_masks = first_masks | _get_stored_masks(trials.run_pass(noise_config, 1))
        if any(not torch.equal(first_masks[key] == 0, second_masks[key] == 0) for key in refilled):
            return refilled
    return frozenset()


def _get_stored_masks(trace: Trace | Exception) -> dict[Attribute, Tensor]:
    if isinstance(trace, Exception):
        return {}
    return {key: tensor for key, (tensor, *_) in trace.stored_tensors.items() if _is_mask(tensor)}


def _is_mask(tensor: Tensor) -> bool:
    """Return whether all values are zero or one other number."""
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or tensor.is_complex()
        or not tensor.numel()
    ):
        return False
    return bool(((tensor == 0) | (tensor == tensor.max())).all())
