"""Trains, resumes and predicts with a small BERT, and writes down what each rank saw: ADDRESS FOLDER [OTHER_RUN]."""

import sys
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

import cellfeed
from cellfeed.integrations.transformers import Trainer

address, folder, *other_run = sys.argv[1], *map(Path, sys.argv[2:])
genes = [f"g{i:05}" for i in range(300)]
vocab = ["<pad>", "<mask>", *genes]
fetched = []


class RecordingBert(transformers.BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, index=None):
        if attention_mask is not None:
            rows = zip(index.tolist(), input_ids, labels, attention_mask.bool(), strict=True)
            seen = [(row, ids[real].tolist(), targets[real].tolist()) for row, ids, targets, real in rows]
            self.seen[self.training].append(seen)
        return super().forward(input_ids, attention_mask, position_ids=position_ids, labels=labels)


class StopAtSix(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_training_stop = state.global_step == 6


def cells(rows=range(101), batch_size=None, padding="longest", **options):
    steps = [cellfeed.RankTokens(vocab, dict.fromkeys(genes, 1.0), max_length=34, padding=padding), cellfeed.Mask()]
    batch_size = batch_size or 16 // world
    return cellfeed.RemoteDataset(address, batch_size=batch_size, rows=list(rows), preprocess=steps, **options)


def counted(batch):
    fetched.append(len(batch["index"]))
    return batch


def arguments(name, **options):
    usual = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "learning_rate": 1e-2, "save_steps": 2}
    usual["logging_steps"] = 4
    quiet = {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False}
    return transformers.TrainingArguments(folder / name, **{**usual, **quiet, **options})


def trainer_of(args, kind=Trainer, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = RecordingBert(transformers.BertConfig(vocab_size=len(vocab), initializer_range=0.3, **sizes))
    model.seen = {True: [], False: []}
    return kind(model, args, **options)


def train(name, dataset, resume=None, callbacks=None, evaluated=None, **options):
    args = arguments(name, eval_strategy="steps" if evaluated else "no", eval_steps=3, **options)
    trainer = trainer_of(args, train_dataset=dataset, eval_dataset=evaluated, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return {
        "trained": trainer.model.seen[True],
        "evaluated": trainer.model.seen[False],
        "loss": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach(),
    }


def refusal(action):
    try:
        action()
    except cellfeed.Error as error:
        return str(error)
    return "no error"


def count_cells(outputs, compute_result):
    fetched.append(len(outputs.label_ids))
    return {"cells": sum(fetched)} if compute_result else {}


args = arguments("predict")
world, found = args.world_size, {}
both = cells(allow=["overlapping_streams"])
found["unbroken"] = train("unbroken", both, evaluated=both)
found["stopped"] = train("stopped", cells(), callbacks=[StopAtSix()], dataloader_num_workers=2)
stop = folder / "stopped/checkpoint-6"
found["resumed"] = train("resumed", cells(transform=counted), stop)
found["fetched"] = sum(fetched)
found["from an epoch's end"] = train("resumed", cells(), folder / "unbroken/checkpoint-4")
found["endless"] = train("endless", cells(repeat=True), max_steps=8)
found["endless resumed"] = train("resumed", cells(repeat=True), folder / "endless/checkpoint-4", max_steps=8)
found["packed"] = train("packed", cells(padding="packed"))
found["packed resumed"] = train("resumed", cells(padding="packed"), folder / "packed/checkpoint-6")
for other in other_run:
    moved = cells(batch_size=8)
    found["moved"] = train("resumed", moved, other / "stopped/checkpoint-6", gradient_accumulation_steps=4)

trainer = trainer_of(args)
val = range(400, 445)
found["predicted"] = {
    "shuffled": tuple(trainer.predict(cells(val))),
    "one batch": tuple(trainer.predict(cells(val, 64))),
    "packed": tuple(trainer.predict(cells(val, padding="packed"))),
}
found["predicted cells"] = trainer.model.seen[False][:3]
fetched.clear()
by_batch = trainer_of(arguments("predict", batch_eval_metrics=True), compute_metrics=count_cells)
found["by batch"] = by_batch.evaluate({"val": cells(val)})

loaded = cells()
loaded.load_state_dict(loaded.state_dict(steps_done=2))
stock = trainer_of(args, transformers.Trainer, train_dataset=cells())
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
mixes_cells = transformers.DebertaV2ForMaskedLM(transformers.DebertaV2Config(vocab_size=len(vocab), **sizes))
found["refusals"] = {
    "packed": refusal(Trainer(mixes_cells, args, train_dataset=cells(padding="packed")).train),
    "overlap": refusal(lambda: train("resumed", cells(), evaluated=cells(range(100, 120)))),
    "stock training": refusal(stock.train),
    "stock evaluation": refusal(lambda: stock.evaluate(cells())),
    "prepared": refusal(lambda: list(trainer.accelerator.prepare(DataLoader(cells(), batch_size=None)))),
    "prepared and loaded": refusal(lambda: list(trainer.accelerator.prepare(DataLoader(loaded, batch_size=None)))),
    "other batch": refusal(lambda: train("resumed", cells(batch_size=5), stop)),
    "other seed": refusal(lambda: train("resumed", cells(seed=1), stop)),
    "other world": refusal(lambda: trainer.predict(cells(rank=0, world_size=3))),
    "drop_last": refusal(lambda: trainer.predict(cells(drop_last=True))),
    "layout": refusal(lambda: trainer.predict(cells(layout="scipy"))),
    "collator": refusal(lambda: trainer_of(args, data_collator=list).predict(cells())),
}
torch.save(found, folder / f"{args.process_index}.pt")
trainer.accelerator.end_training()
