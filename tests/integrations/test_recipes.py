"""Runs each recipe as docs/recipes.md has it, against the model's own code."""

import importlib.util
import json
import os
import re
import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import anndata
import numpy as np
import pytest
import torch
from scipy import spatial, stats

from tests.support import ROOT, Server, torchrun

MODELS = Path(sys.prefix) / "models"  # `make test-integrations` installs models.txt there.


@pytest.fixture(scope="module")
def data(lab):
    parts = [anndata.read_h5ad(path) for path in sorted((lab.folder / "data").iterdir())]
    return anndata.concat(parts)


def code(heading, address):
    sections = re.split(r"^## (.*)", (ROOT / "docs/recipes.md").read_text(), flags=re.M)
    text = sections[0] + sections[sections.index(heading) + 1]
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)).replace("127.0.0.1:50051", address)


def recipe(heading, address):
    names = {}
    exec(code(heading, address), names)
    return SimpleNamespace(**names)


def their_module(name, *absent):
    """One file of a model's package. Its imports for downloads, databases and clusters are left empty."""
    spec = importlib.util.spec_from_file_location(name, MODELS / f"{name.replace('.', '/')}.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    spec.loader.exec_module(module)
    return module


def repeated(ran, row, times, **options):
    (batch,) = ran.cellfeed.RemoteDataset(ran.address, order=ran.cellfeed.Batches([[row] * times]), **options)
    return batch


def assert_alike(ours, theirs):
    """Two counts of the same kinds could be of one distribution."""
    table = np.array([ours, theirs])
    assert stats.chi2_contingency(table[:, table.sum(0) >= 20]).pvalue > 1e-4


def test_p_labels_by_k_cells(lab, data):
    ran = recipe("P labels by K cells", lab.address)
    first, second = ([batch["index"].numpy() for batch in ran.cells] for _ in range(2))
    assert len(first) == 100 and not np.array_equal(first, second)
    assert all(list(Counter(data.obs["cell_type"].iloc[rows]).values()) == [8] * 4 for rows in first)


def test_mining_by_loss_asks_with_the_losses_of_at_most_three_batches_ago(lab):
    text = code("Mining by loss", lab.address) + "    history.append((batch['index'].numpy(), losses.copy()))"
    exec(text, names := {"history": []})
    random, known = np.random.default_rng(0), [np.zeros(1500)] * 3 + [losses for _, losses in names["history"]]
    assert len(names["history"]) == 100
    for step, (rows, _) in enumerate(names["history"]):
        candidates = random.choice(1500, 256, replace=False)
        assert any(sorted(losses[rows]) == sorted(losses[candidates])[-64:] for losses in known[step : step + 3])


def test_a_graph_layer_gives_what_it_gives_on_the_whole_graph(lab, data):
    ran = recipe("A spatial graph network", lab.address)
    slides = data.obsm["spatial"].reshape(3, 500, 2)
    nearest = np.vstack([spatial.KDTree(at).query(at, 9)[1][:, 1:] + 500 * i for i, at in enumerate(slides)])
    edges = torch.tensor(np.array([nearest.ravel(), np.arange(1500).repeat(8)]))
    x = torch.from_numpy(data.X.toarray())
    whole = ran.layer(torch.log1p(1e4 * x / x.sum(1, keepdim=True)), edges)
    torch.testing.assert_close(ran.hidden, whole[ran.batch["index"]], atol=1e-4, rtol=1e-4)


def test_tahoe_x1(lab, data, tmp_path):
    ran = recipe("Tahoe-x1", lab.address)
    module = their_module("tahoe_x1.data.collator", "composer.utils", "tahoe_x1.tokenizer", "tahoe_x1.utils")

    class Vocab(dict):
        get_stoi = dict.copy

    (tmp_path / "drugs.json").write_text(json.dumps({"<pad>": 0, "KRAS": 1, "TP53": 2}))
    options = {"pad_token_id": 0, "pad_value": -2, "mlm_probability": 0.5, "max_length": 2048, "keep_first_n_tokens": 2}
    vocab = Vocab({name: i for i, name in enumerate(ran.vocab)})
    drugs = {"remote": "", "local": tmp_path / "drugs.json"}
    collator = module.DataCollator(vocab, drugs, use_chem_token=True, **options)

    def example(row):
        cell = data.X[row]
        genes, values = [1, *cell.indices + 3], [-2.0, *cell.data.tolist()]
        return {"genes": genes, "expressions": values, "drug": data.obs["perturbation"].iloc[row]}

    apart = []
    for ours in islice(ran.cells, 10):
        # The collator measures its width before it adds <drug>, so it would cut a gene from the longest cell.
        longest = {"genes": list(range(1, 400)), "expressions": [1.0] * 399}
        theirs = collator([*(example(row) for row in ours["index"].tolist()), longest])
        assert torch.equal(ours["drug_ids"], theirs.pop("drug_ids")[:-1].long())
        theirs = {key: value[:-1, : ours["gene"].shape[1]] for key, value in theirs.items()}
        assert torch.equal(ours["gene"], theirs["gene"])
        assert torch.equal(ours["gen_mask"].sum(1), theirs["gen_mask"].sum(1))
        assert torch.equal(ours["expr"], ours["expr_target"].masked_fill(ours["gen_mask"], -1))
        assert (ours["gene"][ours["gen_mask"]] > 2).all()
        apart += (ours["expr_target"] - theirs["expr_target"])[ours["gene"] > 2].abs().tolist()
    assert max(apart) <= 1 and np.mean(apart) < 0.05


def test_uce(lab, data):
    ran, theirs = recipe("UCE", lab.address), their_module("uce.eval_data").sample_cell_sentences
    marks = {"cls_token_idx": 3, "pad_token_idx": 0, "chrom_token_right_idx": 2, "CHROM_TOKEN_OFFSET": 143_574}
    arguments = SimpleNamespace(pad_length=1536, sample_size=1024, **marks)
    ours = repeated(ran, 7, 200, **ran.options)
    counts = torch.from_numpy(data.X[[7] * 200].toarray()).double()
    np.random.seed(0)
    tables = [{"a": table} for table in (ran.token, ran.chromosome, ran.start)]
    sentences, mask, longest, _ = theirs(counts, torch.log1p(counts), "a", arguments, *tables)
    both = [ours["sentences"].numpy(), sentences[:, :longest].numpy()]
    assert both[0].shape == both[1].shape and torch.equal(mask[:, :longest].bool(), sentences[:, :longest] != 0)
    assert_alike(*(np.bincount(one.ravel(), minlength=143_600) for one in both))
    assert_alike(*(np.bincount(one[:, 1] % 4) for one in both))  # Which chromosome comes first.
    for sentence in np.vstack([one[:5] for one in both]):
        assert sentence[0] == 3
        words = sentence[sentence != 0][1:]
        for opening, *tokens, _ in np.split(words, np.flatnonzero(words == 2) + 1)[:-1]:
            columns = np.array(tokens) - 4
            assert set(ran.chromosome[columns]) == {opening - 143_574} and (np.diff(ran.start[columns]) >= 0).all()


def test_scprint(lab, data):
    ran = recipe("scPRINT", lab.address)
    module = their_module("scdataloader.collator", "scdataloader.preprocess", "scdataloader.utils")
    module.load_genes = lambda organisms: data.var.assign(organism="human")
    collator = module.Collator(["human"], how="random expr", max_len=100, organism_name="organism")
    lengths = data.X.getnnz(1)
    np.random.seed(0)
    for row in (lengths.argmin(), lengths.argmax()):
        cell = data.X[row].toarray()[0]
        ours = repeated(ran, row, 500, **ran.options)
        theirs = collator([{"X": cell, "organism": "human"}] * 500)
        for key in ("x", "genes", "depth"):
            assert (ours[key].shape, ours[key].dtype) == (theirs[key].shape, theirs[key].dtype)
        assert torch.equal(ours["depth"], theirs["depth"]) and torch.equal(ours["x"] > 0, theirs["x"] > 0)
        assert np.array_equal(ours["x"], cell[ours["genes"]]) and {len(one.unique()) for one in ours["genes"]} == {100}
        assert_alike(*(np.bincount(one["genes"].ravel(), minlength=400) for one in (ours, theirs)))
    assert lengths.min() < 100 < lengths.max()


RECORD = """
class Record(lightning.Callback):
    losses = []
    def on_train_batch_end(self, trainer, module, outputs, *rest):
        self.losses.append(float(outputs["loss"]))
    def on_train_end(self, trainer, module):
        weights = float(sum(weight.sum() for weight in module.parameters()))
        torch.save((self.losses, weights), f"rank{trainer.global_rank}.pt")
ranks["callbacks"] = [Record()]
"""


def test_state_learns_on_two_ranks(lab, tmp_path):
    *program, fit = code("State", lab.address).strip().splitlines()
    (tmp_path / "train.py").write_text("\n".join([*program, RECORD, fit]))
    torchrun(2, "train.py", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(MODELS)})
    (losses, weights), (others, same) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert len(losses) == len(others) and losses != others and weights == same
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5])


def test_states_sets_are_like_cell_loads(data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(MODELS)
    from cell_load.data_modules import PerturbationDataModule

    cells = data[data.obs["perturbation"] != "TP53"].copy()
    (tmp_path / "data").mkdir()
    cells.write_h5ad(tmp_path / "data" / "screen.h5ad")
    (tmp_path / "screen.toml").write_text(f"[datasets]\nscreen = '{tmp_path / 'data'}'\n[training]\nscreen = 'train'\n")
    columns = {"pert_col": "perturbation", "batch_col": "plate", "control_pert": "control", "barcode": True}
    theirs = PerturbationDataModule(tmp_path / "screen.toml", 4, 0, cell_sentence_len=16, output_space="all", **columns)
    theirs.setup()
    pairs = [(b["pert_cell_barcode"], b["ctrl_cell_barcode"]) for b in theirs.train_dataloader()]
    with Server(tmp_path / "data") as server:
        program = code("State", server.address).split("split =")[0]
        exec(program, names := {})
        options = {"batch_size": 64, "order": names["order"], "obs": ["feed_name"]}
        ours = list(names["cellfeed"].RemoteDataset(server.address, **options))
    sizes, controls = [], []
    for batches in (pairs, [(b["obs"]["feed_name"], b["controls"]["obs"]["feed_name"]) for b in ours]):
        treated, paired = (cells.obs.loc[np.concatenate(side)] for side in zip(*batches, strict=True))
        assert set(paired["perturbation"]) == {"control"}
        assert treated["cell_type"].tolist() == paired["cell_type"].tolist()
        groups = (treated["cell_type"].astype(str) + treated["perturbation"].astype(str)).to_numpy().reshape(-1, 16)
        assert (groups == groups[:, :1]).all()
        sizes.append(Counter(groups[:, 0]))
        controls.append(paired["donor"].value_counts().sort_index())
    assert sizes[0] == sizes[1] and set(treated.index) == set(cells.obs_names)
    assert_alike(*controls)
