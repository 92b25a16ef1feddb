"""Trains scVI on the most variable genes, saves it, loads it and embeds every cell.

python examples/scvi_model.py HOST:PORT MODEL_FOLDER
"""

import sys

import scvi

import cellfeed
from cellfeed.integrations.scvi import ScviDataModule

address, folder = sys.argv[1:]
genes = cellfeed.connect(address).highly_variable_genes(n_top_genes=2_000, batch_key="plate")

data = ScviDataModule(address, batch_key="plate", genes=genes)
model = scvi.model.SCVI(registry=data.registry)
model.train(max_epochs=3, datamodule=data, enable_progress_bar=False)
for epoch, loss in model.history["elbo_train"].itertuples():
    print(f"epoch {epoch}: loss {loss:.3f}")
model.save(folder, overwrite=True, datamodule=data)

model = scvi.model.SCVI.load(folder, adata=False)
print("embedding:", model.get_latent_representation(dataloader=data.inference_dataloader()).shape)
