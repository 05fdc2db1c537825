import copy
import functools
import multiprocessing
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset

from lightning_mcdu.rng import LOCK, preserve_rng, seed_rngs

NUMPY, TORCH, PYTHON = np.random.default_rng(0), torch.Generator(), random.Random(0)
LEGACY = np.random.RandomState(0)
NORMAL = np.random.default_rng(1).normal
settings = types.ModuleType("settings")
settings.GENERATOR = np.random.default_rng(2)


def draw_from_global_generators():
    return random.gauss(0, 1), np.random.randn(), torch.rand(()).item()


def seed_all():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    draw_from_global_generators()  # Python and NumPy now hold the second value of a pair


def test_seed_rngs_is_reproducible_and_restores_the_generators_after_an_error():
    seed_all()
    expected = draw_from_global_generators()
    seed_all()
    with seed_rngs(5):
        first = draw_from_global_generators()
    with pytest.raises(KeyError), seed_rngs(5):
        raise KeyError(draw_from_global_generators())
    assert draw_from_global_generators() == expected
    with seed_rngs(5):
        assert draw_from_global_generators() == first != expected


def test_threads_draw_independently_and_restore_the_generators():
    def draw(seed):
        with seed_rngs(seed):
            first = draw_from_global_generators()
            threading.Event().wait(0.01)
            drawn[seed] = first, draw_from_global_generators()

    drawn = {}
    for seed in range(4):
        draw(seed)
    expected, before = dict(drawn), torch.get_rng_state()
    threads = [threading.Thread(target=draw, args=(seed,)) for seed in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert drawn == expected
    assert torch.get_rng_state().equal(before)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_worker_does_not_inherit_the_lock_of_another_thread():
    held, done = threading.Event(), threading.Event()

    def hold():
        with LOCK:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    worker = multiprocessing.get_context("fork").Process(target=seed_rngs(0)(draw_from_global_generators))
    worker.start()
    done.set()
    worker.join(20)
    worker.kill()
    assert worker.exitcode == 0


def test_cuda_swaps_its_generators_state_and_never_sets_it(monkeypatch):
    """With a mock of the backend, which has no ``set_rng_state``."""
    states = ["the user's"]
    generator = types.SimpleNamespace(graphsafe_get_state=lambda: states[-1], graphsafe_set_state=states.append)
    backend = types.SimpleNamespace(init=lambda: None, current_device=lambda: 1, default_generators=[None, generator])
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    monkeypatch.setattr(torch, "Generator", lambda device, make=torch.Generator: make())
    with seed_rngs(7, torch.device("cuda")):
        assert states[-1].initial_seed() == 7
    assert states[-1] == "the user's"


def draw_jitter():
    return [NUMPY.random() for _ in range(2)]


def make_closure():
    generator = np.random.default_rng(3)
    return lambda: generator.random()


class ClassGeneratorTransform:
    generator = np.random.RandomState(4)

    def __call__(self):
        return self.generator.rand()


class InheritedGeneratorTransform(ClassGeneratorTransform):
    pass


class SlotGeneratorTransform:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random(5)

    def draw(self):
        return self.generator.random()


class PropertyTransform:
    @property
    def noise(self):
        return self.helper()

    @staticmethod
    def helper():
        return PYTHON.random()

    def __call__(self):
        return self.noise


class TransformedDataset(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.transform()


TRANSFORMS = {
    "numpy": lambda: NUMPY.random(),
    "legacy numpy": lambda: LEGACY.randn(),
    "torch": lambda: torch.rand((), generator=TORCH).item(),
    "python": lambda: PYTHON.random(),
    "bound method": lambda: NORMAL(),
    "through a helper": lambda: draw_jitter(),
    "of another module": lambda: settings.GENERATOR.random(),
    "closure": make_closure(),
    "default argument": lambda draw=NORMAL: draw(),
    "partial": functools.partial(random.Random.random, random.Random(7)),
    "class attribute": InheritedGeneratorTransform(),
    "slot": SlotGeneratorTransform().draw,
    "property": PropertyTransform(),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_generators_that_a_dataset_reaches_are_restored(kind):
    dataset = TransformedDataset(TRANSFORMS[kind])
    with preserve_rng(dataset, 0):
        first = dataset[0]
    assert dataset[0] == first != dataset[0]


def test_each_part_of_a_long_concatenation_is_searched():
    dataset = ConcatDataset([TransformedDataset(random.Random(seed).random) for seed in range(300)])
    expected = copy.deepcopy(dataset.datasets[-1].transform.__self__).random()
    with preserve_rng(dataset, 0):
        dataset[299]
    assert dataset[299] == expected


def test_the_search_runs_none_of_the_users_code():
    class Lazy:
        entropy = random.SystemRandom()

        def __getattribute__(self, name):
            asked.append(name)
            raise AttributeError(name)

    asked = []
    with preserve_rng([Lazy()], 0):
        assert asked == []
