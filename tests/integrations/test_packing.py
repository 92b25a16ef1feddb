"""The Hugging Face Trainer serves packed cells only to a model that keeps them apart."""

import random

import numpy as np
import pytest
import torch
import transformers

import cellfeed
from cellfeed.integrations.transformers import Trainer

pytestmark = [pytest.mark.xdist_group("transformers"), pytest.mark.filterwarnings("ignore")]
GENES = [f"g{i:05}" for i in range(300)]
VOCAB = ["<pad>", "<mask>", *GENES]
SIZES = {"vocab_size": len(VOCAB), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
PRECISIONS = ["float32", "autocast", "bfloat16"]


def model_of(name, precision="float32", **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES, **options))
    return model.bfloat16() if precision == "bfloat16" else model


def trainer_of(model, folder, precision="float32", **datasets):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(folder, num_train_epochs=1, bf16=precision == "autocast", **quiet)
    return Trainer(model, args, **datasets)


def cells(atlas, padding="packed", masked=True, **options):
    steps = [cellfeed.RankTokens(VOCAB, dict.fromkeys(GENES, 1.0), max_length=34, padding=padding)]
    options = {
        "batch_size": 8,
        "rows": range(24),
        "preprocess": [*steps, cellfeed.Mask(0.3)] if masked else steps,
        **options,
    }
    return cellfeed.RemoteDataset(atlas.address, **options)


def next_tokens(batch):
    return {**batch, "labels": batch["gene_ids"].masked_fill(batch["gene_ids"] == 0, -100)}


def kinds(batch):
    return {**batch, "labels": batch["obs"]["kind"]}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["RobertaForMaskedLM", "DebertaV2ForMaskedLM", "ModernBertForMaskedLM"])
def test_a_model_that_mixes_packed_cells_is_refused_before_any_step(atlas, tmp_path, name, precision):
    packed = cells(atlas)
    for start in (Trainer.train, lambda one: one.evaluate(packed), lambda one: one.predict(packed)):
        trainer = trainer_of(model_of(name, precision), tmp_path, precision, train_dataset=packed)
        with pytest.raises(cellfeed.Error, match=rf"{name} .*packed cell.*padding='longest'.*\n.*unlike_model"):
            start(trainer)
        assert trainer.state.global_step == 0
    assert len(trainer.predict(cells(atlas, "longest")).predictions) == 24
    assert len(trainer.predict(cells(atlas, allow=["unlike_model"])).predictions) == 24


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["BertForMaskedLM", "ElectraForMaskedLM", "LlamaForCausalLM", "MixtralForCausalLM"])
def test_a_model_that_keeps_cells_apart_gives_what_it_gives_padded_ones(atlas, tmp_path, name, precision):
    causal = "Causal" in name
    options = {"masked": False, "transform": next_tokens} if causal else {}
    model = model_of(name, precision, initializer_range=0.2, **({"num_key_value_heads": 2} if causal else {}))
    trainer = trainer_of(model, tmp_path, precision, train_dataset=cells(atlas, **options))
    trainer.train()
    packed, padded = (
        trainer.evaluate(cells(atlas, padding, **options))["eval_loss"] for padding in ("packed", "longest")
    )
    assert packed == pytest.approx(padded, rel=1e-5 if precision == "float32" else 1e-2)


@pytest.mark.parametrize(
    ("transform", "words"), [(kinds, "fails on packed cells"), (None, "one result for a whole row")]
)
def test_a_classification_head_is_refused_with_the_remedy(atlas, tmp_path, transform, words):
    trainer = trainer_of(model_of("BertForSequenceClassification", num_labels=3), tmp_path)
    options = {"masked": False, "obs": ["kind"], "transform": transform}
    with pytest.raises(cellfeed.Error, match=f"{words}.*padding='longest'"):
        trainer.predict(cells(atlas, **options))
    assert trainer.predict(cells(atlas, "longest", **options)).predictions.shape == (24, 3)


class PoolsEachCell(torch.nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.embedding, self.noise = torch.nn.EmbeddingBag(len(VOCAB), 3, include_last_offset=True), noise

    def forward(self, input_ids, cu_seqlens, labels):
        logits = self.embedding(input_ids[0], cu_seqlens.long())
        logits = logits + self.noise * torch.randn_like(logits)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_model_written_for_packed_cells_classifies_them(atlas, tmp_path, noise):
    torch.manual_seed(0)
    found = trainer_of(PoolsEachCell(noise), tmp_path).predict(
        cells(atlas, masked=False, obs=["kind"], transform=kinds)
    )
    assert found.predictions.shape == (24, 3)
    assert found.label_ids.tolist() == [["B", "NK", "T"].index(kind) for kind in atlas.cells.obs["kind"][:24]]


class GivesOnlyALoss(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels, position_ids=None):
        return {"loss": self.inner(input_ids, position_ids=position_ids, labels=labels).loss}


def test_a_model_that_gives_only_a_loss_is_judged_by_its_hidden_states(atlas, tmp_path):
    trainer_of(GivesOnlyALoss(model_of("BertForMaskedLM")), tmp_path, train_dataset=cells(atlas)).train()
    with pytest.raises(cellfeed.Error, match="attend to each other"):
        trainer_of(GivesOnlyALoss(model_of("DebertaV2ForMaskedLM")), tmp_path, train_dataset=cells(atlas)).train()


def test_a_packed_eval_dataset_is_tried_before_training(atlas, tmp_path):
    datasets = {"train_dataset": cells(atlas, "longest"), "eval_dataset": {"val": cells(atlas, rows=range(30, 40))}}
    trainer = trainer_of(model_of("DebertaV2ForMaskedLM"), tmp_path, **datasets)
    with pytest.raises(cellfeed.Error, match="attend to each other"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_trial_changes_no_weight_that_training_gives(atlas, tmp_path):
    def jittered(batch):
        drop = (torch.rand(1).item() + random.random() + np.random.rand()) / 3 < 0.4
        return {**batch, "gene_ids": batch["gene_ids"].clamp(max=200 if drop else len(VOCAB))}

    def weights(**options):
        trainer = trainer_of(
            model_of("BertForMaskedLM"), tmp_path, train_dataset=cells(atlas, transform=jittered, **options)
        )
        trainer.train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    assert torch.equal(weights(), weights(allow=["unlike_model"]))
