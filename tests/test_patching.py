"""Patches of an instance's methods and attributes."""

import copy
import inspect
import io
import itertools
import pickle
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from lightning_mcdu.patching import patch_attributes, wrap_method


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 2

    def forward(self, value: UndefinedName, offset=0):  # noqa: F821
        return value * self.factor + offset


class PlainScaler:
    def __init__(self):
        self.factor = 2

    forward = Scaler.forward


class SelfCopyingScaler(Scaler):
    def __deepcopy__(self, memo):
        replica = memo[id(self)] = object.__new__(type(self))
        vars(replica).update(copy.deepcopy(vars(self), memo))
        return replica


def add_hundred(method, *args, **kwargs):
    return method(*args, **kwargs) + 100


def save_and_load(instance):
    file = io.BytesIO()
    torch.save({"holder": [instance]}, file)
    file.seek(0)
    return torch.load(file, weights_only=False)["holder"][0]


def test_wrapper_gets_the_calls_of_one_instance():
    module = Scaler()
    attributes = vars(module).copy()
    with wrap_method(module, "forward", add_hundred):
        assert module(1, offset=3) == 105
        assert module.forward(1) == 102
        assert Scaler()(1) == 2
    assert vars(module) == attributes


def test_signature_and_name_are_those_of_the_method():
    module = Scaler()
    with wrap_method(module, "forward", add_hundred), wrap_method(module, "forward", add_hundred):
        signature = inspect.signature(module.forward, annotation_format=inspect.Format.STRING)
        assert str(signature) == "(value: 'UndefinedName', offset=0)"
        assert module.forward.__name__ == "forward"


def test_argument_names_are_those_of_the_method():
    module = nn.Bilinear(1, 1, 1)
    with wrap_method(module, "forward", add_hundred):
        assert inspect.getfullargspec(module.forward).args == ["self", "input1", "input2"]


def test_decorated_method_keeps_its_signature_and_its_inner_function():
    class Model:
        @torch.no_grad()
        def forward(self, value, mask=None):
            return value

    model = Model()
    with wrap_method(model, "forward", add_hundred), wrap_method(model, "forward", add_hundred):
        assert str(inspect.signature(model.forward)) == "(value, mask=None)"
        assert model.forward.__wrapped__ is Model.forward.__wrapped__


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_can_be_removed_in_any_order(order):
    module = nn.Identity()
    attributes = vars(module).copy()
    stacks = {letter: ExitStack() for letter in "abc"}
    for letter, stack in stacks.items():
        stack.enter_context(wrap_method(module, "forward", lambda method, text, letter=letter: method(text) + letter))
        stack.enter_context(patch_attributes(module, label=letter))
    for letter in order:
        assert module("") == "".join(stacks)
        assert module.label == max(stacks)
        stacks.pop(letter).close()
    assert vars(module) == attributes


@pytest.mark.parametrize("module_type", [Scaler, PlainScaler, SelfCopyingScaler])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, save_and_load, lambda instance: pickle.loads(pickle.dumps(instance))]
)
def test_copy_has_no_patch(module_type, duplicate):
    module = module_type()
    with (
        wrap_method(module, "forward", lambda method, value: method(value) + 100),
        patch_attributes(module, factor=5, callback=lambda: None),
    ):
        replica = duplicate(module)
        assert module.forward(1) == 105
        assert vars(replica).keys() == vars(module_type()).keys()
        assert replica.forward.__self__ is replica
        assert replica.forward(1) == 2
    assert vars(module).keys() == vars(module_type()).keys()


def test_stored_reference_to_a_wrapped_method_does_not_keep_the_wrapper():
    module = Scaler()
    with wrap_method(module, "forward", add_hundred):
        module.stored_method = module.forward
        replica = copy.deepcopy(module)
    assert replica.stored_method.__self__ is replica
    assert module.stored_method(1) == 2


def test_method_that_other_code_replaced_meanwhile_is_kept():
    module = Scaler()
    with wrap_method(module, "forward", add_hundred):
        inner_method = module.forward
        module.forward = lambda value: -inner_method(value)
    assert module(1) == -2


def test_patches_are_removed_after_an_error():
    module = Scaler()
    attributes = vars(module).copy()
    with pytest.raises(TypeError), wrap_method(module, "forward", add_hundred), patch_attributes(module, factor=None):
        module(1)
    assert vars(module) == attributes
