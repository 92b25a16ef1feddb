"""A small BERT learns masked genes through Hugging Face's Trainer. Run again, it resumes from its last checkpoint.

torchrun --nproc-per-node=2 examples/hugging_face_bert.py HOST:PORT CHECKPOINT_FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertForMaskedLM, TrainingArguments

import cellfeed
from cellfeed.integrations.transformers import Trainer

address, folder = sys.argv[1:]
args = TrainingArguments(
    folder,
    num_train_epochs=3,
    learning_rate=3e-3,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)

stats = cellfeed.connect(address).gene_stats(preprocess=[cellfeed.Normalize()], nonzero_median=True)
medians = stats.to_pandas().set_index("gene")["nonzero_median"].dropna()
vocab = ["<pad>", "<mask>", *medians.index]
steps = [cellfeed.RankTokens(vocab, medians, max_length=32), cellfeed.Mask(rate=0.15)]
parts = {"train": 0.8, "val": 0.2}
train, val = (
    cellfeed.RemoteDataset(address, batch_size=32, preprocess=steps, split=cellfeed.Split(name, parts, by="donor"))
    for name in parts
)

config = BertConfig(
    vocab_size=len(vocab), hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
)
trainer = Trainer(BertForMaskedLM(config), args, train_dataset=train, eval_dataset=val)
trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
for entry in trainer.state.log_history:
    if "eval_loss" in entry:
        trainer.accelerator.print(f"epoch {entry['epoch']:.0f}: validation loss {entry['eval_loss']:.3f}")
trainer.accelerator.end_training()
