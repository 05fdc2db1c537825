"""Multilabel and numeric labels, placeholder labels, and the texts that annotators see."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from labelling_helpers import (
    CLASS_NAMES,
    IDS,
    fill_copy,
    get_targets,
    make_model,
    open_project,
    read_records,
    score_pool,
    write_file,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mcdu import LabellingProject, MCDropoutError, estimate_uncertainty, load_result

pytestmark = [pytest.mark.usefixtures("use_temporary_directory"), pytest.mark.filterwarnings("error::UserWarning")]

TEXTS = ["Short.", 'A "long" one,\nwith lines; ' * 9000, "Naïve 日本語 " * 40, "Two\tcolumns"]


def test_a_multilabel_round_gives_targets_for_binary_cross_entropy():
    project = open_project(task="multilabel")
    model = make_model(9 * torch.tensor([[1.0, 0, 0], [1, 1, 0], [0, 0, 0]]), -4)
    sheet = project.write_sheet(load_result(score_pool(project, model).save("result")))
    assert [record["suggestion"] for record in read_records(sheet)] == ["cat; dog", "dog", "none", "cat; dog"]
    assert project.read_sheet(fill_copy(sheet, sheet, ["Fox ;cat;", "dog, fox", "None", "skip"])) == 4
    project = open_project(class_names=["fox", "dog", "cat"], task="multilabel")
    assert get_targets(project) == {"a.png": [1, 0, 1], "b.png": [1, 1, 0], "c.png": [0, 0, 0]}
    assert project.read_sheet(sheet) == 0
    project.label({"a.png": [], "c.png": {"cat", "dog"}})
    inputs, targets = next(iter(DataLoader(project.labelled, 3)))
    assert targets.tolist() == [[0, 0, 0], [1, 1, 0], [0, 1, 1]]
    nn.functional.binary_cross_entropy_with_logits(model(inputs), targets).backward()
    assert project.status().rounds[0].labels == {"fox": 1, "dog": 2, "cat": 1, "skip": 1}


def test_a_regression_round_gives_targets_for_mean_squared_error():
    project = open_project(task="regression")
    model = make_model(torch.tensor([[-1.5, 2, 0.25]]))
    sheet = project.write_sheet(score_pool(project, model))
    assert [record["suggestion"] for record in read_records(sheet)] == ["-1.5", "2", "0.25", "-1.5"]
    assert project.read_sheet(fill_copy(sheet, sheet, ["-1.5", "0", "Skip", ""])) == 3
    project.label({"d.png": torch.tensor([4.0])})
    project = open_project(task="regression")
    assert get_targets(project) == {"a.png": -1.5, "b.png": 0, "d.png": 4}
    inputs, targets = next(iter(DataLoader(project.labelled, 3)))
    loss = nn.functional.mse_loss(model(inputs)[:, 0], targets)
    loss.backward()
    assert project.status().rounds[0].agreement == pytest.approx(max(0, 1 - loss.item() / targets.var(correction=0)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "1,250", "\u22122"], [1.5, 1.25, -2]),
        (["0.5", "1.250", "1E+3"], [0.5, 1.25, 1000]),
        (["1.234,5", "1 234,5", "'-3"], [1234.5, 1234.5, -3]),
        (["1,234.5", "1,234,567", "1'234"], [1234.5, 1234567, 1234]),
    ],
)
def test_numbers_are_read_in_any_locale(cells, expected):
    project = open_project(task="regression")
    project.read_sheet(
        write_file("sheet.csv", "id;label\n" + "\n".join(map("{};{}".format, IDS[:3], cells, strict=True)))
    )
    assert list(get_targets(project).values()) == expected


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("regression", 'id,label\na.png,"1,234"', "decimals or for thousands.*row 2"),
        ("regression", "id;label\na.png;1.234", "decimals or for thousands"),
        ("regression", "id\tlabel\na.png\t1.234\nb.png\t2,5", "decimals or for thousands"),
        ("regression", "id,label\na.png,1,5", "Row 2 has more cells"),
        ("regression", "id,label\na.png,nan", "'nan' is not a finite number"),
        ("regression", "id,label\na.png,1e999", "not a finite number"),
        ("regression", "id,label\na.png,01.03.2024", "not a finite number"),
        ("regression", "id,label\na.png,10%", "not a finite number"),
        ("multilabel", "id;label\na.png;cat;dog", "Row 2 has more cells"),
        ("multilabel", "id,label\na.png,cat;skip", "combines 'skip'"),
        ("multilabel", "id,label\na.png,none;cat", "combines 'none'"),
        ("multilabel", "id,label\na.png,cat;owl", "'owl' is not a class"),
        ("multilabel", "id,label\na.png,;", "';' is not a class"),
        ("multiclass", "id,label\na.png,cat;dog", "'cat;dog' is not a class"),
    ],
)
def test_an_ambiguous_or_invalid_label_is_rejected(task, text, message):
    with pytest.raises(MCDropoutError, match=message):
        open_project(task=task).read_sheet(write_file("sheet.csv", text))


def test_stored_labels_are_not_reinterpreted_for_another_task():
    open_project(class_names=["1", "2"]).label({"a.png": "2"})
    with pytest.raises(MCDropoutError, match="does not fit task='regression'"):
        open_project(task="regression")
    open_project(class_names=["1", "2"], task="multilabel").label({"b.png": "1;2"})
    with pytest.raises(MCDropoutError, match="does not fit task='multiclass'"):
        open_project(class_names=["1", "2"])


@pytest.mark.parametrize(
    ("task", "shape", "message"),
    [
        ("segmentation", (3, 2, 2), "masks. Use an `ActivePool`"),
        ("multilabel", (3, 2, 2), "masks. Use an `ActivePool`"),
        ("tokens", (4, 3), "spans. Use an `ActivePool`"),
        ("regression", (12,), "several numbers"),
        ("multilabel", (12,), "Open the project with task='multilabel'"),
    ],
)
def test_labels_that_a_sheet_cannot_hold_are_refused(task, shape, message):
    project = open_project()
    model = nn.Sequential(nn.Dropout(), nn.Linear(3, 12), nn.Unflatten(1, shape))
    result = score_pool(project, model, task=task)
    with pytest.raises(MCDropoutError, match=message):
        project.write_sheet(result, "label_studio")
    assert not list(project.folder.glob("round*"))


def test_detections_are_refused():
    project = open_project()
    result = score_pool(project)
    with pytest.raises(MCDropoutError, match=r"boxes\. Use an `ActivePool`"):
        project.write_sheet(replace(result, info=replace(result.info, task="detection")))


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (("x", 0), ("x", 2, 2)),
        (("x", None, "name"), ("x", 2, "name", 2)),
        (("x", torch.tensor([-1.0])), ("x", torch.tensor([2.0]), 2)),
        (("x", 128), ("x", 128, 2)),
        ({"x": 0, "labels": -100}, {"x": 0, "labels": 2, "label": 2}),
        ({"x": "text", "target": 1}, {"x": "text", "target": 2, "label": 2}),
        ({"x": "text", "target": "a topic"}, {"x": "text", "target": "a topic", "label": 2}),
    ],
)
def test_a_placeholder_label_is_replaced(sample, expected):
    project = LabellingProject("project", [sample] * 4, IDS, CLASS_NAMES)
    project.label({"b.png": "fox"})
    assert repr(project.labelled[0]) == repr(expected)


@pytest.mark.parametrize("sample", [([7, 8], [0, 0]), {"tokens": [7, 8], "token_types": [0, 0]}])
def test_an_input_of_zeros_is_not_a_placeholder(sample):
    project = LabellingProject("project", [sample] * 4, IDS, CLASS_NAMES)
    project.label({"b.png": "fox"})
    assert project.labelled[0] == ((*sample, 2) if isinstance(sample, tuple) else sample | {"label": 2})


def test_a_multilabel_placeholder_is_replaced():
    dataset = TensorDataset(torch.ones(4, 5), torch.zeros(4, 3))
    project = LabellingProject("project", dataset, IDS, CLASS_NAMES, task="multilabel")
    project.label({"b.png": "fox"})
    assert project.labelled[0][1].tolist() == [0, 0, 1]


def test_an_item_that_may_be_a_label_or_a_feature_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match=r"items \[1\] .* look like labels"):
        project = LabellingProject("project", [("x", 0), ("x", 1), ("x", 0), ("x", 2)], IDS, CLASS_NAMES)
    project.label({"a.png": "fox"})
    assert project.labelled[0] == ("x", 0, 2)


def tokenize(text):
    return torch.tensor(list(text[:300].encode()))


class TextClassifier(nn.Module):
    """Takes a list of texts or a batch of tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 4)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 3))

    def forward(self, tokens):
        rows = map(tokenize, tokens) if isinstance(tokens[0], str) else tokens
        return self.head(torch.stack([self.embedding(row).mean(0) for row in rows]))


def collate_texts(texts):
    return nn.utils.rnn.pad_sequence(list(map(tokenize, texts)), batch_first=True)


@pytest.mark.parametrize("layout", ["strings", "mapping", "collate_fn", "preview_fn"])
def test_the_first_round_shows_whole_texts_of_unequal_length(layout):
    datasets = {
        "mapping": [{"tokens": tokenize(text), "text": text} for text in TEXTS],
        "preview_fn": [{"tokens": tokenize(text), "row": 10 + row} for row, text in enumerate(TEXTS)],
    }
    project = LabellingProject("project", datasets.get(layout, TEXTS), list("abcd"), CLASS_NAMES)
    data = DataLoader(project.unlabelled, 4, collate_fn=collate_texts) if layout == "collate_fn" else project.unlabelled
    options = {"acquisition": "coverage", "num_picks": 4}
    if layout == "preview_fn":
        options["preview_fn"] = lambda batch: [TEXTS[row - 10] for row in batch["row"]]
        options["forward_fn"] = lambda model, batch: model(batch["tokens"])
    result = load_result(estimate_uncertainty(TextClassifier(), data, 2, **options).save("result"))
    expected = dict(zip("abcd", TEXTS, strict=True))
    tasks = json.loads(project.write_sheet(result, "label_studio").read_text())
    assert {task["data"]["sample_id"]: task["data"]["text"] for task in tasks} == expected
    sheet = project.write_sheet(result)
    content = sheet.read_bytes().decode()
    assert all(text.replace('"', '""') in content for text in TEXTS)
    sheet.write_bytes(content.replace(",,", ",dog,").encode())
    assert project.read_sheet(sheet) == 4


def test_unpadded_samples_get_the_scores_that_they_get_alone():
    model = TextClassifier()
    project = LabellingProject("project", list(map(tokenize, TEXTS)), IDS, CLASS_NAMES)
    result, expected = (estimate_uncertainty(model, project.unlabelled, 4, batch_size=size) for size in (3, 1))
    torch.testing.assert_close(result.columns, expected.columns)


def test_lists_of_unequal_length_name_the_remedy():
    project = LabellingProject("project", [{"tokens": tokenize(text).tolist()} for text in TEXTS], IDS, CLASS_NAMES)
    with pytest.raises(MCDropoutError, match=r"unequal length.*collate_fn"):
        estimate_uncertainty(TextClassifier(), project.unlabelled)


def test_every_text_of_a_pair_is_shown_and_no_line_starts_a_formula():
    samples = [{"tokens": torch.tensor([1]), "claim": "=1", "text": "One\n=2\t@3"}] * 4
    project = LabellingProject("project", samples, list("abcd"), CLASS_NAMES)
    result = score_pool(project, TextClassifier())
    record = read_records(project.write_sheet(result))[0]
    assert (record["preview"], record["preview_2"]) == ("One\n'=2\t'@3", "'=1")
    assert 'value="$text_2"' in Path(project.write_sheet(result, "label_studio")).with_suffix(".xml").read_text()


@pytest.mark.parametrize("sheet_format", ["csv", "label_studio"])
def test_a_sheet_with_nothing_to_look_at_says_so(sheet_format):
    project = open_project(range(4))
    with pytest.warns(UserWarning, match="nothing but ids, such as '0'"):
        project.write_sheet(score_pool(project), sheet_format)
