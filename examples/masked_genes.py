"""A small transformer that predicts the expression bins of masked genes.

python examples/masked_genes.py HOST:PORT [--packed] [--bucketed]
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import cellfeed

BATCH, LENGTH, BINS, WIDTH, HEADS = 32, 2048, 51, 32, 2


class MaskedGeneModel(nn.Module):
    """One transformer layer, which takes padded or packed tokens and gives the loss."""

    def __init__(self, n_tokens):
        super().__init__()
        self.genes, self.values = nn.Embedding(n_tokens, WIDTH), nn.Embedding(BINS + 1, WIDTH)
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.head = nn.Linear(WIDTH, BINS)

    def attend(self, projected, mask=None):
        queries, keys, values = projected.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)

    def forward(self, batch):
        x = self.genes(batch["gene_ids"]) + self.values(batch["values"])
        if "cu_seqlens" in batch:  # On a GPU, a variable-length attention kernel takes cu_seqlens in one call.
            cells = self.project(x).split(batch["cu_seqlens"].diff().tolist())
            attended = torch.cat([self.attend(cell[None])[0] for cell in cells])
        else:
            attended = self.attend(self.project(x), batch["mask"][:, None, None])
        x = x + self.mix(attended)
        hidden = batch["labels"] != -100
        return cross_entropy(self.head((x + self.feed(x))[hidden]), batch["labels"][hidden])


def vocabulary(address):
    return ["<pad>", "<cls>", *dict.fromkeys(cellfeed.connect(address).var()["feed_gene"].to_pylist())]


def masked_cells(address, vocab, packed=False, bucketed=False):
    padding = "packed" if packed else "longest"
    tokens = cellfeed.GeneTokens(vocab, max_length=LENGTH, keep="random", bins=BINS, cls="<cls>", padding=padding)
    order = cellfeed.Shuffle(bucket_by="feed_detected", bucket_size=BATCH) if bucketed else cellfeed.Shuffle()
    steps = [tokens, cellfeed.Mask(on="values", value=BINS)]
    return cellfeed.RemoteDataset(address, batch_size=BATCH, order=order, preprocess=steps, dtype="int64")


def train(model, optimizer, batches):
    losses = []
    for batch in batches:
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(losses) / len(losses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("--packed", action="store_true", help="put cells end to end, with no padding")
    parser.add_argument("--bucketed", action="store_true", help="batch cells of like length")
    arguments = parser.parse_args()
    vocab = vocabulary(arguments.address)
    cells = masked_cells(arguments.address, vocab, arguments.packed, arguments.bucketed)
    model = MaskedGeneModel(len(vocab))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(3):
        print(f"epoch {epoch}: loss {train(model, optimizer, cells):.3f}")
