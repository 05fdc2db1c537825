"""PyTorch Geometric, with its own datamodules. Validation gives probabilities to a metric and computes no loss."""

import lightning as L
import torch
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset, LightningNodeData
from torch_geometric.nn import GCN, GIN, MLP, global_add_pool
from torchmetrics import Accuracy

from benchmarks.libraries.case import Case, make_trainer


class GraphClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gnn = GIN(4, 16, num_layers=2, dropout=0.3, jk="cat")
        self.classifier = MLP([16, 16, 3], norm="batch_norm", dropout=0.3)
        self.val_acc = Accuracy(task="multiclass", num_classes=3)

    def forward(self, x, edge_index, batch):
        return self.classifier(global_add_pool(self.gnn(x, edge_index), batch))

    def training_step(self, data, batch_idx):
        return F.cross_entropy(self(data.x, data.edge_index, data.batch), data.y)

    def validation_step(self, data, batch_idx):
        y_hat = self(data.x, data.edge_index, data.batch)
        self.val_acc(y_hat.softmax(dim=-1), data.y)
        self.log("val_acc", self.val_acc, on_step=False, on_epoch=True, batch_size=data.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class NodeClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gnn = GCN(4, 16, num_layers=2, out_channels=3, dropout=0.5)
        self.val_acc = Accuracy(task="multiclass", num_classes=3)

    def forward(self, x, edge_index):
        return self.gnn(x, edge_index)

    def training_step(self, data, batch_idx):
        return F.cross_entropy(self(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])

    def validation_step(self, data, batch_idx):
        y_hat = self(data.x, data.edge_index)[data.val_mask]
        self.val_acc(y_hat.softmax(dim=-1), data.y[data.val_mask])
        self.log("val_acc", self.val_acc, on_step=False, on_epoch=True, batch_size=len(y_hat))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def make_datamodule_fit_fn(module, datamodule, epochs):
    def fit(callbacks):
        make_trainer(callbacks, epochs).fit(module, datamodule)
        return module, datamodule.val_dataloader()

    return fit


def make_random_graph(nodes):
    return Data(x=torch.randn(nodes, 4), edge_index=torch.randint(nodes, (2, 2 * nodes)))


def make_graph_case():
    graphs = [make_random_graph(4 + number % 7) for number in range(240)]
    pool = [graph.clone() for graph in graphs[160:]]
    for graph in graphs:
        graph.y = graph.x[:, :3].sum(0).argmax()[None]
    datamodule = LightningDataset(graphs[:160], graphs[160:], batch_size=32)
    fit = make_datamodule_fit_fn(GraphClassifier(), datamodule, epochs=5)
    return Case(fit, lambda module, data: (module(data.x, data.edge_index, data.batch), data.y), pool)


def make_node_case():
    graph = make_random_graph(300)
    graph.y, graph.train_mask = graph.x[:, :3].argmax(1), torch.rand(300) < 0.6
    same_class = graph.y[graph.edge_index[0]] == graph.y[graph.edge_index[1]]
    graph.edge_index = graph.edge_index[:, same_class]
    graph.val_mask = ~graph.train_mask
    fit = make_datamodule_fit_fn(NodeClassifier(), LightningNodeData(graph, loader="full"), epochs=10)
    return Case(fit, lambda module, data: (module(data.x, data.edge_index)[data.val_mask], data.y[data.val_mask]))


CASES = {"`GIN`, graph classification": make_graph_case, "`GCN`, nodes of one graph": make_node_case}
