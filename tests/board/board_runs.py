"""Small runs that write exports, and a client for the plugin's routes."""

import base64
import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from tensorboard.plugins.base_plugin import TBContext
from tiny_runs import Classifier, call_seeded
from torch import nn
from torch.utils.data import Dataset
from werkzeug.test import Client

from lightning_mcdu import MCDropoutUncertainty
from lightning_mcdu.board.plugin import UncertaintyPlugin

CLASS_NAMES = ["cat", "<img src=x onerror=alert(1)>", "=fox"]


class Pictures(Dataset):
    """Images whose pixels span 0 to 255, so that a thumbnail equals its image, each with a label and a text."""

    def __init__(self, count, seed=0, side=8):
        self.pixels = call_seeded(lambda: torch.randint(256, (count, 3, side, side)), seed)
        self.pixels[:, 0, 0, :2] = torch.tensor([0, 255])
        self.labels = self.pixels.sum((2, 3)).argmax(1)
        self.texts = [f"<b>text</b> {index} of seed {seed} é" for index in range(count)]

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index] / 64 - 2, self.labels[index], self.texts[index]


def make_image_model():
    layers = call_seeded(lambda: [nn.Flatten(), nn.Linear(192, 16), nn.Dropout(0.4), nn.Linear(16, 3)])
    return Classifier(nn.Sequential(*layers))


def make_result(seed, index=range(130), ids=None, **info):
    """Return a random classification result. A sample's label depends on its index, and every tenth has none."""
    index = torch.tensor(index)
    metric = MCDropoutUncertainty(head="logits", class_names=CLASS_NAMES)
    logits = call_seeded(lambda: torch.randn(5, len(index), 3) + torch.randn(len(index), 3), seed)
    metric.update(logits, torch.where(index % 10 == 9, -100, index % 3), index=index)
    result = metric.result()
    return replace(result, id=result.id if ids is None else ids, info=replace(result.info, **info))


def decode_image(url):
    """Return ``[channels, height, width]``."""
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return torch.tensor(np.atleast_3d(image)).movedim(-1, 0)


class BoardClient:
    """Calls the plugin's WSGI applications, with default parameters."""

    def __init__(self, log_directory, **defaults):
        self.plugin = UncertaintyPlugin(TBContext(logdir=str(log_directory)))
        self.applications = self.plugin.get_plugin_apps()
        self.defaults = {"list": "all"} | defaults

    def send_request(self, route, **parameters):
        return Client(self.applications[f"/{route}"]).get(query_string=self.defaults | parameters)

    def get_json(self, route, **parameters):
        response = self.send_request(route, **parameters)
        assert response.status_code == 200, response.text
        return response.json

    def get_error(self, route, **parameters):
        response = self.send_request(route, **parameters)
        assert response.status_code == 422, response.text
        return response.json["error"]

    def list_samples(self, **parameters):
        """Return the samples of all pages."""
        page_count = self.get_json("samples", **parameters)["page_count"]
        pages = (self.get_json("samples", **parameters, page=page) for page in range(page_count))
        return [sample for page in pages for sample in page["samples"]]

    def list_index(self, **parameters):
        return [sample["index"] for sample in self.list_samples(**parameters)]

    def list_validation_names(self, **parameters):
        return [each["name"] for each in self.get_json("validations", **parameters)["validations"]]
