"""chemprop's ``MPNN``. Its step hands missing labels to its metrics as zeros, with a mask."""

import itertools

import numpy as np
from chemprop import data, models, nn

from benchmarks.libraries.case import NO_LABEL, Case, expand_binary_logit, make_fit_fn


def make_molecules():
    """Return chains of carbon, nitrogen and oxygen, and their counts of the last two, ``[molecules, 2]``."""
    chains = ["".join(atoms) for size in (3, 4, 5) for atoms in itertools.product("CNO", repeat=size)]
    smiles = np.random.permutation(chains)[:192].tolist()
    return smiles, np.array([[molecule.count("N"), molecule.count("O")] for molecule in smiles], dtype=float)


def split_molecules(smiles, targets):
    """Return training and validation sets that lack a third of the second task's labels, and a pool."""
    targets[::3, 1] = np.nan
    points = [data.MoleculeDatapoint.from_smi(molecule, y) for molecule, y in zip(smiles, targets, strict=True)]
    pool = data.MoleculeDataset([data.MoleculeDatapoint.from_smi(molecule) for molecule in smiles[128:]])
    return data.MoleculeDataset(points[:128]), data.MoleculeDataset(points[128:]), pool


def make_mpnn_fit_fn(predictor, train, val):
    encoder = nn.BondMessagePassing(d_h=32, dropout=0.1)
    module = models.MPNN(encoder, nn.MeanAggregation(), predictor, batch_norm=True, max_lr=0.01, warmup_epochs=1)
    return make_fit_fn(
        module, data.build_dataloader(train, 16), data.build_dataloader(val, 32, shuffle=False), epochs=5
    )


def compute_raw_outputs(module, batch):
    return module.predictor.train_step(module.fingerprint(batch.bmg, batch.V_d, batch.X_d))


def make_regression_case():
    smiles, counts = make_molecules()
    train, val, pool = split_molecules(smiles, 50 + 20 * counts)
    scaler = train.normalize_targets()
    val.normalize_targets(scaler)
    unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
    predictor = nn.RegressionFFN(n_tasks=2, input_dim=32, hidden_dim=32, dropout=0.1, output_transform=unscale)
    return Case(
        make_mpnn_fit_fn(predictor, train, val),
        lambda module, batch: (compute_raw_outputs(module, batch), batch.Y),
        pool,
    )


def make_classification_case():
    smiles, counts = make_molecules()
    train, val, pool = split_molecules(smiles, (counts > 1).astype(float))
    predictor = nn.BinaryClassificationFFN(n_tasks=2, input_dim=32, hidden_dim=32, dropout=0.1)

    def predict(module, batch):
        return expand_binary_logit(compute_raw_outputs(module, batch)), batch.Y.nan_to_num(NO_LABEL).long()

    return Case(make_mpnn_fit_fn(predictor, train, val), predict, pool)


CASES = {
    "`MPNN` regression, missing labels": make_regression_case,
    "`MPNN` classification, missing labels": make_classification_case,
}
