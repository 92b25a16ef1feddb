"""Predicts a perturbed set's mean expression from its paired controls.

python examples/perturbation.py HOST:PORT
"""

import sys

import torch

import cellfeed

SET = 16
controls = cellfeed.Controls("perturbation == 'control'", match=["cell_type", "plate"], missing="drop")
cells = cellfeed.RemoteDataset(
    sys.argv[1],
    batch_size=8 * SET,
    where="perturbation != 'control'",
    order=cellfeed.Grouped(["cell_type", "perturbation"], SET, controls),
    obs=["perturbation"],
    preprocess=[cellfeed.Normalize(), cellfeed.Log1p()],
    layout="dense",
)
effects = torch.nn.Embedding(len(cells.categories["perturbation"]), len(cells.genes))
optimizer = torch.optim.Adam(effects.parameters(), 0.03)

for epoch in range(3):
    losses = []
    for batch in cells:
        treated, untreated = (part["X"].view(-1, SET, len(cells.genes)).mean(1) for part in (batch, batch["controls"]))
        loss = torch.nn.functional.mse_loss(untreated + effects(batch["obs"]["perturbation"][::SET]), treated)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
