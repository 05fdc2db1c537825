"""scikit-activeml's rules, with their default settings, on the networks of the benchmarks."""

import numpy as np
import torch
from skactiveml import pool as strategies
from skactiveml.base import SkactivemlClassifier, SkactivemlRegressor
from skactiveml.regressor import SklearnRegressor
from sklearn.tree import DecisionTreeRegressor

PEERS = ("MaxHerding", "DropQuery", "Badge", "TypiClust")
REGRESSION_PEERS = ("GreedySamplingTarget", "RegressionTreeBasedAL")


class Head(SkactivemlClassifier):
    """A trained last layer, as a classifier of embeddings."""

    def __init__(self, layer):
        super().__init__(classes=np.arange(layer.out_features))
        self.layer = layer

    def fit(self, X, y, sample_weight=None):
        raise NotImplementedError("The layer is trained already.")

    @torch.no_grad()
    def predict_proba(self, X):
        return self.layer(torch.as_tensor(X, dtype=torch.float32)).softmax(1).numpy()

    def predict(self, X):
        return self.predict_proba(X).argmax(1)


@torch.no_grad()
def select_with_peer(name, model, inputs, labelled, labels, count, seed):
    """Return the positions of ``count`` picks. The rule gets the input of the last layer, as ``coverage`` does."""
    partial_labels = np.full(len(inputs), np.nan)
    partial_labels[labelled] = labels
    options = {"clf": Head(model[-1]), "fit_clf": False} if name in ("DropQuery", "Badge") else {}
    np.random.seed(seed)  # DropQuery's k-means draws from the global generator
    strategy = getattr(strategies, name)(random_state=seed)
    return list(map(int, strategy.query(model[:-1](inputs).numpy(), partial_labels, batch_size=count, **options)))


class RegressionHead(SkactivemlRegressor):
    """A trained last layer with one output, as a regressor of embeddings."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def fit(self, X, y, sample_weight=None):
        raise NotImplementedError("The layer is trained already.")

    @torch.no_grad()
    def predict(self, X):
        return self.layer(torch.as_tensor(X, dtype=torch.float32))[:, 0].numpy()


@torch.no_grad()
def select_with_regression_peer(name, model, inputs, labelled, targets, count, seed):
    """Return the positions of ``count`` picks. The rule gets the input of the last layer, as ``coverage`` does."""
    partial_targets = np.full(len(inputs), np.nan)
    partial_targets[labelled] = targets
    options = {"reg": RegressionHead(model[-1]), "fit_reg": False}
    if name == "RegressionTreeBasedAL":
        options = {"reg": SklearnRegressor(DecisionTreeRegressor(min_samples_leaf=2, random_state=seed))}
    strategy = getattr(strategies, name)(random_state=seed)
    return np.ravel(strategy.query(model[:-1](inputs).numpy(), partial_targets, batch_size=count, **options)).tolist()
