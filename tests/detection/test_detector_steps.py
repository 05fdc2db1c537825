"""The callback finds a detector in each kind of step, and leaves its training unchanged."""

from types import MethodType

import pytest
import torch
import transformers
from detectors import (
    ARCHITECTURES,
    DetectorModule,
    build_detr,
    build_torchvision_detector,
    collate_lists,
    collate_padded,
    make_loader,
    make_samples,
    make_trainer,
    validate,
)
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import box_convert

from lightning_mcdu import MCDropoutError, MCDropoutUncertaintyCallback, estimate_uncertainty


class MetricModule(DetectorModule):
    def __init__(self, net, box_format="xyxy"):
        super().__init__(net)
        self.metric = MeanAveragePrecision(box_format)

    def validation_step(self, batch):
        images, targets = batch
        self.metric.update(self.net(list(images)), list(targets))


class LossModule(DetectorModule):
    def validation_step(self, batch):
        self.net.train()
        self.log("loss", self.training_step(batch), batch_size=1)
        self.net.eval()


class TrainModeModule(DetectorModule):
    def on_validation_model_eval(self):
        self.train()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=1)


class DetrLossModule(DetectorModule):
    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=1)


class DetrReturningModule(DetectorModule):
    def validation_step(self, batch):
        output = self.net(batch["pixel_values"], batch["pixel_mask"])
        return transformers.DetrImageProcessor().post_process_object_detection(output, 0.0)


class DetrMetricModule(MetricModule):
    def validation_step(self, batch):
        targets = [
            {"boxes": box_convert(target["boxes"], "cxcywh", "xyxy"), "labels": target["class_labels"]}
            for target in batch["labels"]
        ]
        self.metric(DetrReturningModule.validation_step(self, batch), targets)


def assert_same_boxes(result, expected):
    assert result.info.task == "detection"
    assert len(result.detections.fields["scores"])
    torch.testing.assert_close(result.tables, expected.tables)
    torch.testing.assert_close(result.columns, expected.columns)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "DETR"])
def test_each_kind_of_step_gives_the_boxes_of_the_detector(architecture, tmp_path):
    if architecture == "DETR":
        net = build_detr(dropout=0.2)
        module_types = [DetrReturningModule, DetrMetricModule, DetrLossModule]
    else:
        net = build_torchvision_detector(architecture, dropout=0.2)
        module_types = [DetectorModule, MetricModule, LossModule]
        net.backbone[1].momentum = 0  # the step in train mode would change the statistics between the batches
    loader = make_loader(collate_padded if architecture == "DETR" else collate_lists, batch_size=2, count=3)
    module = MetricModule(net)  # one instance, so that its trials run once
    expected = estimate_uncertainty(module, loader, 4, forward_fn=call_net)
    for module_type in module_types:
        module.validation_step = MethodType(module_type.validation_step, module.train())
        result = validate(module, loader, tmp_path)["val"]
        assert "`net` in `validation_step`" in result.info.watched
        assert_same_boxes(result, expected)
    assert len(module.metric.detection_scores) == 3


def call_net(module, batch):
    return module.net(batch["pixel_values"], batch["pixel_mask"]) if isinstance(batch, dict) else module.net(batch[0])


def test_a_detr_that_finds_nothing_is_not_a_token_classifier(tmp_path):
    module = DetrLossModule(build_detr(finds_nothing=True))
    result = validate(module, make_loader(collate_padded, count=3), tmp_path, add_dropout=0.2)["val"]
    assert (result.info.task, result.summary["num_missed"], result.summary["num_boxes"]) == ("detection", 3, 0)


class DecodingModule(MetricModule):
    """No module returns detections, and the batch has its targets as rows of (image, label, x, y, width, height)."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.Dropout(), nn.Conv2d(8, 1, 1)), "xywh")
        self.seen = []

    def decode(self, images):
        boxes = torch.tensor([[0.0, 0, 16, 16], [16, 0, 16, 16], [0, 16, 16, 16], [16, 16, 16, 16]])
        scores = (self.net(images).flatten(1) + 1).sigmoid()
        return [{"boxes": boxes, "scores": each, "labels": torch.ones(4, dtype=torch.long)} for each in scores]

    def validation_step(self, batch):
        images, rows = batch
        self.seen.append(len(images))
        own_rows = [rows[rows[:, 0] == number] for number in range(len(images))]
        self.metric.update(
            self.decode(images), [{"boxes": each[:, 2:], "labels": each[:, 1].long()} for each in own_rows]
        )


def collate_rows(samples):
    rows = [
        [number, label, *box]
        for number, (_, target) in enumerate(samples)
        for label, box in zip(target["labels"], box_convert(target["boxes"], "xyxy", "xywh").tolist(), strict=True)
    ]
    return torch.stack([image[..., :32] for image, _ in samples]), torch.tensor(rows).view(-1, 6)


def test_a_step_that_decodes_the_boxes_is_run_itself(tmp_path):
    module = DecodingModule()
    images, _ = collate_rows(make_samples())
    results = validate(module, make_loader(collate_rows), tmp_path, pool=images)
    assert module.seen == [3, 2]
    assert len(module.metric.detection_scores) == 5

    def detect(module, batch):
        return [each | {"boxes": box_convert(each["boxes"], "xywh", "xyxy")} for each in module.decode(batch[0])]

    expected = estimate_uncertainty(module, [(images, [each for _, each in make_samples()])], 4, forward_fn=detect)
    assert_same_boxes(results["val"], expected)
    assert results["val"].summary["num_true_positives"] == 3
    torch.testing.assert_close(results["pool"].bald, expected.bald)


def test_a_loss_on_boxes_without_detections_is_refused(tmp_path):
    class Module(DetectorModule):
        def forward(self, images):
            return self.net(images[0][None])

        def validation_step(self, batch):
            logits = self(batch[0])
            self.log("loss", nn.functional.cross_entropy(logits, torch.zeros_like(logits[:, 0]).long()), batch_size=1)

    with pytest.raises(MCDropoutError, match=r"Expected detections.*forward_fn"):
        validate(Module(nn.Conv2d(3, 2, 1)), make_loader(), tmp_path)


@pytest.mark.parametrize("architecture", ["FCOS", "DETR"])
def test_a_pool_needs_no_targets(architecture, tmp_path):
    if architecture == "DETR":
        module = DetrLossModule(build_detr())
        loader = make_loader(collate_padded, count=3)
        pool = [{key: batch[key] for key in ("pixel_values", "pixel_mask")} for batch in loader]
    else:
        module = MetricModule(build_torchvision_detector(architecture))
        loader = make_loader(count=3)
        pool = DataLoader([image for image, _ in make_samples(3)], 2, collate_fn=list)
    results = validate(module, loader, tmp_path, pool=pool, add_dropout=0.2, num_picks=2)
    torch.testing.assert_close(results["pool"].bald, results["val"].bald)
    assert len(results["pool"].picks) == 2
    assert "outcomes" not in results["pool"].detections[0]


@pytest.mark.parametrize(
    ("architecture", "module_type"),
    [("FasterRCNN", LossModule), ("RetinaNet", TrainModeModule), ("DETR", DetrLossModule)],
)
def test_training_is_bit_identical(architecture, module_type, tmp_path):
    states = []
    callback = MCDropoutUncertaintyCallback(num_passes=3, add_dropout=0.2)
    for callbacks in ([], [callback]):
        net = build_detr(0.1) if architecture == "DETR" else build_torchvision_detector(architecture, 0.1)
        loader = make_loader(collate_padded if architecture == "DETR" else collate_lists, 2, count=4)
        trainer = make_trainer(tmp_path, *callbacks, max_epochs=2, num_sanity_val_steps=int(architecture == "DETR"))
        trainer.fit(module_type(net), loader, loader)
        states.append([net.state_dict(), torch.get_rng_state(), trainer.callback_metrics["loss"]])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (callback.results["val"].info.task, callback.results["val"].info.epoch) == ("detection", 1)


def test_without_validation_the_training_step_shows_the_detector(tmp_path):
    class Module(DetectorModule):
        validation_step = None

    callback = MCDropoutUncertaintyCallback(num_passes=3, pool=make_loader(), add_dropout=0.2)
    make_trainer(tmp_path, callback).fit(Module(build_torchvision_detector("FCOS")), make_loader())
    assert list(callback.results["pool"].detections) == list(range(5))


def test_predict_scores_a_list_of_images(tmp_path):
    class Module(DetectorModule):
        def predict_step(self, batch):
            return self.net(batch)

    module = Module(build_torchvision_detector("FCOS", dropout=0.2))
    loader = DataLoader([image for image, _ in make_samples(3)], 2, collate_fn=list)
    callback = MCDropoutUncertaintyCallback(num_passes=3)
    make_trainer(tmp_path, callback).predict(module, loader)
    assert list(callback.results["predict"].detections) == [0, 1, 2]


def test_pool_may_be_a_list_of_bare_images(tmp_path):
    module = MetricModule(build_torchvision_detector(ARCHITECTURES[0], dropout=0.3))
    callback = MCDropoutUncertaintyCallback(2, pool=[image for image, _ in make_samples(3)])
    make_trainer(tmp_path, callback).validate(module, make_loader(count=3), verbose=False)
    assert callback.results["pool"].bald.gt(0).all()
    torch.testing.assert_close(callback.results["pool"].bald, callback.results["val"].bald)
