import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cellfeed
from tests.support import torchrun

pytestmark = pytest.mark.xdist_group("transformers")
JOB = Path(__file__).with_name("transformers_job.py")
# An epoch is 101 cells: 7 steps of 16 over all ranks, in 4 updates. The run stops after 6 updates, which is 11 steps.
CELLS, STEPS, STOP = 101, 7, 11


@pytest.fixture(scope="module")
def runs(atlas, tmp_path_factory):
    """For each world size, what each rank wrote down."""
    folders = {world: tmp_path_factory.mktemp("transformers") for world in (1, 2)}
    torchrun(2, JOB, atlas.address, folders[2])
    alone = subprocess.run([sys.executable, JOB, atlas.address, folders[1], folders[2]], capture_output=True, text=True)
    assert alone.returncode == 0, alone.stderr[-4000:]
    return {
        world: [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(world)]
        for world, folder in folders.items()
    }


@pytest.fixture(params=[1, 2])
def ranks(runs, request):
    return runs[request.param]


def joined(batches_of_ranks):
    """Each cell's row, tokens and labels, in the order of the stream."""
    return [cell for step in zip(*batches_of_ranks, strict=True) for batch in step for cell in batch]


def seen(ranks, run, stage="trained"):
    return joined(rank[run][stage] for rank in ranks)


def test_each_epoch_has_every_cell_once_with_new_masks_on_any_world_size(runs):
    whole = seen(runs[2], "unbroken")
    epochs = [sorted(whole[start : start + CELLS]) for start in range(0, len(whole), CELLS)]
    assert [[row for row, _, _ in epoch] for epoch in epochs] == [list(range(CELLS))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert whole == seen(runs[1], "unbroken")
    assert torch.equal(*(rank["unbroken"]["weights"] for rank in runs[2]))


def test_a_resumed_run_sees_the_cells_and_masks_of_an_unbroken_one(ranks):
    for rank in ranks:
        whole = rank["unbroken"]["trained"]
        assert rank["stopped"]["trained"] == whole[:STOP]
        assert rank["resumed"]["trained"] == whole[STOP:]
        assert rank["from an epoch's end"]["trained"] == whole[STEPS:]
        assert len(rank["endless"]["trained"]) == 16
        assert rank["endless resumed"]["trained"] == rank["endless"]["trained"][8:]
        for run in ("resumed", "from an epoch's end"):
            torch.testing.assert_close(rank[run]["weights"], rank["unbroken"]["weights"], atol=1e-4, rtol=0)
        torch.testing.assert_close(rank["packed resumed"]["weights"], rank["packed"]["weights"], atol=1e-4, rtol=0)
    assert sum(rank["fetched"] for rank in ranks) == len(seen(ranks, "resumed"))


@pytest.mark.parametrize("run", ["unbroken", "packed"])
def test_the_loss_falls(ranks, run):
    first, _, last = ranks[0][run]["loss"]
    assert last < first


def test_a_run_of_two_ranks_resumes_on_one_with_twice_the_accumulation(runs):
    assert seen(runs[1], "moved") == seen(runs[2], "resumed")


def test_every_evaluation_sees_each_cell_once_with_the_same_masks(ranks):
    evaluated = seen(ranks, "unbroken", "evaluated")
    assert sorted(row for row, _, _ in evaluated[:CELLS]) == list(range(CELLS))
    assert evaluated == evaluated[:CELLS] * 4
    assert ranks[0]["by batch"]["eval_val_cells"] == 45


@pytest.mark.parametrize("stream", ["shuffled", "one batch", "packed"])
def test_predictions_are_in_cell_order_and_the_loss_is_the_mean_over_labels(runs, ranks, stream):
    cells = sorted(joined(rank["predicted cells"] for rank in ranks))
    assert [row for row, _, _ in cells] == list(range(400, 445))
    expected, _, _ = runs[1][0]["predicted"]["one batch"]
    for rank in ranks:
        logits, labels, metrics = rank["predicted"][stream]
        for place, (_, tokens, targets) in enumerate(cells):
            assert labels[place].tolist() == targets + [-100] * (labels.shape[1] - len(targets))
            np.testing.assert_allclose(logits[place, : len(tokens)], expected[place, : len(tokens)], atol=1e-4)
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits).flatten(0, 1), torch.tensor(labels).flatten())
        assert metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_what_would_lose_cells_is_refused_with_the_remedy(ranks):
    remedies = {
        "packed": "pass padding='longest'",
        "overlap": "give each its own part of one Split",
        "stock training": "use cellfeed.integrations.transformers.Trainer",
        "stock evaluation": "use cellfeed.integrations.transformers.Trainer",
        "prepared": "prepare only the model" if len(ranks) > 1 else "no error",
        "prepared and loaded": "prepare only the model",
        "other batch": "keep batch_size * processes * gradient_accumulation_steps",
        "other seed": "the seed was 0 and is 1",
        "other world": "leave out rank= and world_size=",
        "drop_last": "evaluation needs every cell once",
        "layout": "use layout='dense'",
        "collator": "mask with cellfeed.Mask",
    }
    for rank in ranks:
        for case, remedy in remedies.items():
            assert remedy in rank["refusals"][case], case


@pytest.mark.filterwarnings("ignore")
def test_a_classifier_ignores_unlabelled_cells_names_its_cells_and_keeps_its_provenance(atlas, tmp_path):
    import transformers

    from cellfeed.integrations.transformers import Trainer

    options = {"obs": ["note"], "transform": lambda batch: {**batch, "labels": batch["obs"]["note"]}}
    steps = [cellfeed.GeneTokens(list(atlas.cells.var_names), max_length=9)]
    cells = cellfeed.RemoteDataset(atlas.address, batch_size=50, rows=range(700, 900), preprocess=steps, **options)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=300, **sizes))
    arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=1, report_to=[], use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=cells)
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    for folder in ("final", "checkpoint-4"):
        assert json.loads((tmp_path / folder / "cellfeed_provenance.json").read_text()) == cells.provenance()
    logits, labels, metrics = output = trainer.predict(cells)
    assert output.index.tolist() == list(range(700, 900))
    notes = atlas.cells.obs["note"].iloc[output.index]
    assert labels.tolist() == [{"x": 0, "é y": 1}.get(note, -100) for note in notes]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels))
    assert metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-4)
