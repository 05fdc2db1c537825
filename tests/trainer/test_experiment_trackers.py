"""W&B and MLflow, through their real clients: offline, and on local files."""

import html
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from PIL import Image
from scored_sets import SPECIAL_TEXTS, make_result, make_special_text_result, replace_info
from tiny_runs import Classifier, fit, make_callback, make_dataset, make_trainer
from torch.utils.data import DataLoader

from lightning_mcdu import load_result
from lightning_mcdu.reporting.cells import escape_text
from lightning_mcdu.trainer import publishing
from lightning_mcdu.trainer.logger_keys import encode_name

pytestmark = pytest.mark.filterwarnings("error:MC dropout could not")
PICTURE = np.arange(4 * 5 * 3, dtype=np.uint8).reshape(4, 5, 3)


@pytest.fixture(autouse=True)
def _work_offline(tmp_path, monkeypatch):
    environment = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": f"file:{tmp_path}/mlruns",
        "DO_NOT_TRACK": "true",
    }
    directories = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (environment | directories).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(publishing, "render_images", lambda result: {"chart": PICTURE})


def publish_hostile_texts(logger):
    """Returns the result. The global generators are where they were."""
    run, result = make_trainer(logger=logger), replace_info(make_special_text_result(), name="probé+1", epoch=0, step=0)
    publisher, states = publishing.Publisher(run, "mcdu", None), (random.getstate(), torch.get_rng_state().tolist())
    run.predicting = True
    publisher.publish([result], in_hook=False)
    assert (random.getstate(), torch.get_rng_state().tolist()) == states
    return result


def get_column(table, name):
    return [row[table["columns"].index(name)] for row in table["data"]]


def check_texts(table):
    for name in ("id", "preview", "pred_name"):
        assert get_column(table, name) == list(map(escape_text, SPECIAL_TEXTS))


def test_wandb(monkeypatch):
    import wandb  # once the environment is offline

    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True)
    logger, callback = (
        WandbLogger(project="tests", prefix="fold0", settings=settings),
        make_callback(pool=make_dataset(9, 1)),
    )
    run, rows = logger.experiment, []
    try:
        log = run.log
        monkeypatch.setattr(run, "log", lambda row: rows.append(row) or log(row))
        fit(Classifier(), callback, logger=logger, max_epochs=2)
        texts = publish_hostile_texts(logger)
    finally:
        run.finish()
        wandb.teardown()

    def find_stored_file(pattern):
        return list(Path(run.dir, "media").glob(pattern))

    last = {key: value for row in rows if row["trainer/global_step"] == 5 for key, value in row.items()}
    val, pool = callback.results["val"], callback.results["pool"]
    assert last["fold0-mcdu/val/bald"] == pytest.approx(val.summary["bald"])
    assert last["fold0-mcdu/val/histogram/bald"].histogram == np.histogram(val.bald.double(), 30)[0].tolist()
    assert last["fold0-mcdu/pool/picks"].get_column("index") == pool.picks.tolist()
    assert last["fold0-mcdu/val/queue"].get_column("bald") == val.bald[val.queue].tolist()
    assert "fold0-mcdu/val/picture/chart" in last
    assert np.array_equal(Image.open(find_stored_file("images/fold0-mcdu/val/picture/chart*")[0]), PICTURE)
    assert any(
        val.report() in html.unescape(file.read_text("utf-8")) for file in find_stored_file("html/*/val/report*")
    )
    assert load_result(f"tests/{run.id}/mcdu/val/epoch=1-step=6") == val

    (table,), (page,) = find_stored_file("table/*/prob*/queue*"), find_stored_file("html/*/prob*/report*")
    check_texts(json.loads(table.read_text("utf-8")))
    assert "<b>" not in page.read_text("utf-8")
    assert texts.report() in html.unescape(page.read_text("utf-8"))


@pytest.mark.filterwarnings("ignore:MLFlow only allows")
def test_mlflow(tmp_path):
    import mlflow  # once the environment is offline

    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns", prefix="fold0")
    fit(Classifier(), callback := make_callback(pool=make_dataset(9, 1)), logger=logger, max_epochs=2)
    publish_hostile_texts(logger)

    client, run = mlflow.MlflowClient(f"file:{tmp_path}/mlruns"), logger.run_id
    val, pool = callback.results["val"], callback.results["pool"]
    assert [each.info.run_id for each in client.search_runs([logger.experiment_id])] == [run]
    assert [each.step for each in client.get_metric_history(run, "fold0-mcdu/val/bald")] == [2, 5]
    picks = client.load_table(logger.experiment_id, "fold0-mcdu/pool/picks.json", [run])
    assert picks["index"].tolist() == pool.picks.tolist()

    directory = tmp_path / "mlruns" / logger.experiment_id / run
    assert (directory / "artifacts/fold0-mcdu/val/report/step_000000005.txt").read_text("utf-8") == val.report() + "\n"
    (picture,) = directory.glob("artifacts/images/*val*chart?step?5?*.png")
    assert np.array_equal(Image.open(picture), PICTURE)
    check_texts(
        json.loads((directory / "artifacts/fold0-mcdu" / encode_name("probé+1") / "queue.json").read_text("utf-8"))
    )
    assert load_result(directory / "mcdu/val/epoch=1-step=6") == val


@pytest.mark.filterwarnings("error:MLFlow only allows")
def test_any_set_name_gets_its_own_mlflow_series(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    names = ["画像", "写真", "rot+30", "rot30", "rot=30", "a..b", "a.b", "A.B", "猫" * 90]
    probes = {name: make_dataset(4 + index, 1) for index, name in enumerate(names)}
    loggers = [MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns"), CSVLogger(tmp_path)]
    callback = make_callback(probes=probes, export_dir=tmp_path / "exports")
    checkpoint = ModelCheckpoint(tmp_path, monitor="mcdu/rot+30/bald")
    trainer = make_trainer(callback, checkpoint, logger=loggers, max_epochs=2, enable_checkpointing=True)
    loader = DataLoader(make_dataset(8, 2), 8)
    trainer.fit(Classifier(), loader, loader)
    (returned,) = trainer.validate(trainer.lightning_module, loader, verbose=False)

    client, run_id = mlflow.MlflowClient(f"file:{tmp_path}/mlruns"), loggers[0].run_id
    size_keys = [key for key in client.get_run(run_id).data.metrics if key.endswith("/num_samples")]
    sizes = {key: [each.value for each in client.get_metric_history(run_id, key)] for key in size_keys}
    assert sizes.pop("mcdu/val/num_samples") == [8] * 3
    assert sorted(sizes.values()) == [[len(data)] * 3 for data in probes.values()]
    assert sizes["mcdu/rot30/num_samples"][0] == len(probes["rot30"])
    assert checkpoint.best_model_score is not None
    heading = Path(loggers[1].log_dir, "metrics.csv").read_text("utf-8").splitlines()[0].split(",")
    for name, data in probes.items():
        assert returned[f"mcdu/{name}/num_samples"] == len(data)
        assert f"mcdu/{name}/num_samples" in heading
    assert len(list((tmp_path / "exports").iterdir())) >= len(names)  # a filesystem may ignore case


@pytest.mark.filterwarnings("error:MLFlow only allows")
def test_any_output_name_gets_its_own_mlflow_series(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    names = ["年齢", "性別", "a+b", "ab", "confidence", "histogram", "..", "ab/bald", "x" * 300, "file\udcff"]
    outputs = {name: replace_info(make_result(size=4 + index), output_name=name) for index, name in enumerate(names)}
    result = replace(replace_info(make_result(size=3), name="val", epoch=0, step=0), secondary_outputs=outputs)
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")
    trainer = make_trainer(logger=logger)
    trainer.predicting = True
    publishing.Publisher(trainer, "検証", None).publish([result], in_hook=False)
    metrics = mlflow.MlflowClient(f"file:{tmp_path}/mlruns").get_run(logger.run_id).data.metrics
    sizes = sorted(value for key, value in metrics.items() if key.endswith("/num_samples"))
    assert sizes == list(range(3, 4 + len(names)))
