"""The metric accepts pushed chunks of passes, which lets the metrics of several outputs share one stream."""

import torch

from lightning_mcdu import MCDropoutUncertainty


def test_pushed_chunks_give_the_result_of_an_iterator():
    passes = torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0))
    target = torch.arange(5) % 3
    pulled = MCDropoutUncertainty(head="logits")
    pulled.update(iter(passes.split(4)), target)

    pushed = MCDropoutUncertainty(head="logits")
    batch = pushed.begin_batch(passes[:4], target)
    batch.add_chunk(passes[4:])
    pushed.update(batch.finish())
    assert pushed.result() == pulled.result()
