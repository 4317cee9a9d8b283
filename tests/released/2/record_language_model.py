"""Writes a converted language model, as commit 1a6f782 pickled it on torch 2.11 and transformers 5.17.

record_language_model.py FOLDER. The file holds the model, with its `FusedLoss`, some tokens and their loss.
"""

import sys
from pathlib import Path

import torch
import transformers

import paddle_ops as po

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
config = transformers.LlamaConfig(**sizes, vocab_size=31, initializer_range=0.5, use_cache=False)
model, tokens = po.convert(transformers.LlamaForCausalLM(config)).eval(), torch.randint(31, (2, 9))
stored = {"model": model, "tokens": tokens, "loss": model(tokens, labels=tokens).loss.detach()}
torch.save(stored, Path(sys.argv[1], "language_model.pt"))
