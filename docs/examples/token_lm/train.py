"""Trains a very small language model on text and codec tokens.

Run `feeder prepare config.toml` first, and then `torchrun --nproc-per-node 2 train.py`.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

from feeder import Loader
from feeder.transformers import Trainer

VOCAB_SIZE = 1000 + 2 * 2048  # 1,000 ids for text and special ids, then two codebooks

args = TrainingArguments(
    "run",
    num_train_epochs=2,
    per_device_train_batch_size=2,  # packed rows
    learning_rate=1e-2,
    logging_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    use_cpu=torch.cuda.device_count() < 2,
    ddp_find_unused_parameters=False,
)
set_seed(args.seed)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, num_attention_heads=2, **sizes))

with Loader("config.toml", batch_size=args.train_batch_size, device=args.device) as loader:
    Trainer(model, args, train_dataset=loader).train()
