"""How total entropy and BALD differ, on synthetic passes of a binary classifier.

Run ``python examples/entropy_vs_bald.py``. It needs matplotlib, and writes ``entropy_vs_bald.png``.
"""

import math

import torch
from matplotlib.figure import Figure

from lightning_mcdu.functional import decompose, to_probabilities

PASSES = 10
JITTER = 0.01
OUTPUT_PATH = "entropy_vs_bald.png"


def make_scenarios(p: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return each pass's probability of the positive class for each value of ``p``, ``[passes, len(p)]``."""
    steady = p.expand(PASSES, -1)
    noise = torch.randn(steady.shape, generator=torch.Generator().manual_seed(0))
    odd = torch.arange(PASSES)[:, None] % 2 == 1
    return {
        "Steady\nevery pass says p": steady,
        f"Jittered\npasses say p, give or take {JITTER}": (steady + JITTER * noise).clamp(0, 1),
        "Flipping\npasses alternate between p and 1 - p": torch.where(odd, 1 - steady, steady),
    }


def main() -> None:
    p = torch.linspace(0, 1, 101)
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    figure.suptitle(f"Entropy says that the model is unsure; BALD, that its {PASSES} passes disagree", size=14)
    axes = figure.subplots(2, 3, sharex=True, sharey=True)
    for (title, passes), (upper, lower) in zip(make_scenarios(p).items(), axes.T, strict=True):
        scores = decompose(to_probabilities(passes[..., None], head="probs"))
        upper.set_title(title)
        upper.plot(p, scores.predictive_entropy, color="black", linewidth=2.5, label="total")
        upper.plot(p, scores.expected_entropy, color="tab:orange", linestyle="--", label="aleatoric")
        lower.plot(p, scores.bald, color="tab:blue", linewidth=2.5)
        lower.text(0.5, 0.45, f"at most {scores.bald.max():.2g}", color="tab:blue", ha="center")
        lower.set_xlabel("p")
        print(f"{title.splitlines()[0]:9} entropy up to {scores.predictive_entropy.max():.4f}, ", end="")
        print(f"BALD up to {scores.bald.max():.4f}")
    for panel in axes.flat:
        panel.set_yticks([0, 0.2, 0.4, math.log(2)], ["0", "0.2", "0.4", "ln 2"])
        panel.grid(alpha=0.3)
    axes[0, 0].set_ylabel("Entropy (nats)")
    axes[0, 0].legend(loc="lower center")
    axes[1, 0].set_ylabel("BALD = total - aleatoric (nats)")
    figure.savefig(OUTPUT_PATH, dpi=110)
    print(f"Wrote {OUTPUT_PATH}")


if __name__ == "__main__":
    main()
