"""A pool's gallery shows its picks."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_mcdu import ActivePool, MCDropoutUncertaintyCallback, estimate_uncertainty, load_result

IMAGES = torch.rand(60, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def make_segmenter(dropout=0.3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Dropout(dropout), nn.Conv2d(6, 3, 1))


def make_classifier(dropout=0.3):
    return nn.Sequential(make_segmenter(dropout), nn.Flatten(), nn.Linear(192, 3))


def assert_shows_images(result, index):
    images = IMAGES[index] - IMAGES[index].amin((1, 2, 3), keepdim=True)
    expected = 255 * images / images.amax((1, 2, 3), keepdim=True)
    torch.testing.assert_close(result.gallery["image"].float(), expected.expand(-1, 3, -1, -1), atol=0.51, rtol=0)


def get_figure_texts(result):
    return [text.get_text() for axes in result.plot().axes for text in axes.texts]


class CountingImages(Dataset):
    """Raises once ``max_load_count`` samples have been loaded by it or its copies."""

    loads = []  # noqa: RUF012

    def __init__(self, max_load_count=1000):
        self.max_load_count = max_load_count
        self.loads.clear()

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, position):
        if len(self.loads) >= self.max_load_count:
            raise OSError("the share is offline")
        self.loads.append(position)
        return IMAGES[position]


@pytest.mark.parametrize(("acquisition", "dropout"), [("coverage", 0.3), ("random", 0.3), ("margin", 0.0)])
@pytest.mark.filterwarnings("ignore:MC dropout found no stochastic layers")
def test_the_gallery_shows_the_first_twenty_picks(acquisition, dropout):
    pool = ActivePool(IMAGES, range(0, 60, 4))
    result = estimate_uncertainty(make_classifier(dropout), pool.unlabelled, 4, acquisition=acquisition, num_picks=23)
    assert_shows_images(result, result.picks[:20])
    texts = get_figure_texts(result)
    assert "Picks to label next: 1 to 10" in texts
    assert texts[0].split()[0] == str(int(result.picks[0]))


def test_only_the_shown_picks_are_loaded_again():
    estimate_uncertainty(make_classifier(), CountingImages(), 4, acquisition="random", top_k=0, num_picks=23)
    loads_without_gallery = list(CountingImages.loads)
    result = estimate_uncertainty(make_classifier(), CountingImages(), 4, acquisition="random", num_picks=23)
    assert CountingImages.loads == loads_without_gallery + sorted(result.picks[:20].tolist())

    data = CountingImages(max_load_count=len(loads_without_gallery))
    fallback = estimate_uncertainty(make_classifier(), data, 4, acquisition="random", num_picks=23)
    assert fallback.picks.equal(result.picks)
    assert_shows_images(fallback, fallback.queue)
    assert fallback.info.fallbacks[-1] == "gallery of the picks: OSError: the share is offline"


def test_a_stream_shows_its_queue():
    result = estimate_uncertainty(make_classifier(), list(IMAGES.split(7)), 4, acquisition="random")
    assert not result.info.indexed
    assert_shows_images(result, result.queue)
    assert "Most uncertain by BALD: 1 to 10" in get_figure_texts(result)


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_segmenter()

    def validation_step(self, batch):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))


class WeightSwap(L.Callback):
    def on_validation_batch_end(self, trainer, module, *_):
        module.net[0].weight.data.neg_()


def score_masks(directory, *callbacks):
    callback = MCDropoutUncertaintyCallback(4, pool=IMAGES, acquisition="random", num_picks=7, export_dir=directory)
    trainer = L.Trainer(callbacks=[callback, *callbacks], accelerator="cpu", logger=False, enable_progress_bar=False)
    masks = (3 * IMAGES[:8, 0]).long()
    trainer.validate(Segmenter(), DataLoader(list(zip(IMAGES[:8], masks, strict=True)), 8), verbose=False)
    return callback.results["pool"]


def test_the_maps_of_the_picks_give_their_scores(tmp_path):
    result = score_masks(tmp_path)
    assert_shows_images(result, result.picks)
    torch.testing.assert_close(result.gallery["epistemic"].mean((1, 2)), result.bald[result.picks])
    assert load_result(tmp_path / "pool/epoch=0-step=0").gallery_index.equal(result.picks)


def test_maps_from_other_weights_are_not_shown(tmp_path):
    result = score_masks(tmp_path, WeightSwap())
    assert list(result.gallery) == ["image"]
    assert_shows_images(result, result.picks)
    assert "weights were swapped" in result.info.fallbacks[-1]
