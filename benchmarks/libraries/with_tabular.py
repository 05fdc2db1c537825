"""pytorch-tabular, which builds the module and the Trainer itself, from the ``pytorch_lightning`` namespace."""

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig, FTTransformerConfig

from benchmarks.libraries.case import Case

NUMBERS = ["a", "b", "c"]


def make_tabular_case(model_config, make_target, predict):
    frame = pd.DataFrame(np.random.randn(384, 3), columns=NUMBERS).assign(kind=np.random.choice(list("xyz"), 384))
    frame["target"] = make_target(frame)
    train, val = frame[:256], frame[256:]
    trainer_config = TrainerConfig(
        batch_size=32,
        max_epochs=5,
        accelerator="cpu",
        early_stopping=None,
        checkpoints=None,
        load_best=False,
        progress_bar="none",
        trainer_kwargs={"enable_model_summary": False},
    )
    tabular = TabularModel(
        data_config=DataConfig(target=["target"], continuous_cols=NUMBERS, categorical_cols=["kind"]),
        model_config=model_config,
        optimizer_config=OptimizerConfig(),
        trainer_config=trainer_config,
        verbose=False,
    )

    def fit(callbacks):
        tabular.fit(train, val, callbacks=callbacks)
        return tabular.model, tabular.datamodule.val_dataloader()

    return Case(fit, predict, lambda: tabular.datamodule.prepare_inference_dataloader(val.drop(columns="target")))


def make_classification_case():
    config = CategoryEmbeddingModelConfig(task="classification", layers="32-16", dropout=0.2, learning_rate=0.01)

    def predict(module, batch):
        return module(batch)["logits"], batch["target"][:, 0]

    return make_tabular_case(config, lambda frame: frame[NUMBERS].idxmax(axis=1), predict)


def make_regression_case():
    sizes = {"input_embed_dim": 8, "num_heads": 2, "num_attn_blocks": 1}
    config = FTTransformerConfig(task="regression", learning_rate=0.01, **sizes)

    def predict(module, batch):
        return module(batch)["logits"], batch["target"]

    return make_tabular_case(config, lambda frame: frame["a"] - frame["b"] + (frame["kind"] == "x"), predict)


CASES = {
    "`CategoryEmbeddingModel` classification": make_classification_case,
    "`FTTransformer` regression": make_regression_case,
}
