"""A small transformer that predicts the expression bins of masked genes.

python examples/masked_genes.py HOST:PORT
"""

import sys

import torch
from torch import nn

import cellfeed

BINS, WIDTH = 51, 32
address = sys.argv[1]
vocab = ["<pad>", "<cls>", *dict.fromkeys(cellfeed.connect(address).var()["feed_gene"].to_pylist())]
tokens = cellfeed.GeneTokens(vocab, max_length=64, keep="random", bins=BINS, cls="<cls>")
cells = cellfeed.RemoteDataset(address, batch_size=64, preprocess=[tokens], dtype="int64")

genes, values = nn.Embedding(len(vocab), WIDTH), nn.Embedding(BINS + 1, WIDTH)
encoder, head = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True), nn.Linear(WIDTH, BINS)
optimizer = torch.optim.Adam(nn.ModuleList([genes, values, encoder, head]).parameters(), 3e-3)

for epoch in range(3):
    losses = []
    for batch in cells:
        hidden = (torch.rand(batch["mask"].shape) < 0.15) & (batch["values"] > 0)
        inputs = genes(batch["gene_ids"]) + values(batch["values"].masked_fill(hidden, BINS))
        outputs = encoder(inputs, src_key_padding_mask=~batch["mask"])
        loss = nn.functional.cross_entropy(head(outputs[hidden]), batch["values"][hidden])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
