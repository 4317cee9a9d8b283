"""Whole language models of transformers, and their loss."""

import copy
import pickle

import pytest
import torch

import paddle_ops as po
from paddle_ops._loading import extension

from support.launches import kernels

FAMILIES = {
    family: SIZES
    | {"num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": 99, "pad_token_id": 0, "head_dim": 16}
    for family in ("Llama", "Qwen3", "Mistral", "Gemma2", "Phi3", "Olmo2", "Starcoder2", "Cohere", "Granite")
} | {"GPT2": {"n_embd": WIDTH, "n_head": 2, "n_layer": 2, "vocab_size": 99}}


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_language_model_compiles_to_as_many_graphs_as_the_stock_one(family):
    stock = transformers.AutoModelForCausalLM.from_config(config(family, **FAMILIES[family], use_cache=False))
    tokens = torch.randint(99, (3, 17))

    def graphs_and_loss(model):
        graphs = []
        torch.compiler.reset()
        compiled = torch.compile(model.eval(), backend=lambda graph, _: graphs.append(graph) or graph)
        loss = compiled(tokens, labels=tokens).loss.item()
        return len(graphs), loss

    assert graphs_and_loss(po.convert(copy.deepcopy(stock))) == pytest.approx(graphs_and_loss(stock))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_language_model_trains_as_the_stock_one(family, checkpoints, device):
    stock = transformers.AutoModelForCausalLM.from_config(
        config(family, **FAMILIES[family], use_cache=False)
    ).to(device)
    if checkpoints:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    ours, tokens = po.convert(copy.deepcopy(stock)), torch.randint(99, (3, 17), device=device)

    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    want = list(train(stock))
    with po.override():
        assert list(train(ours)) == pytest.approx(want, rel=1e-4)
    assert ("cross_entropy_rows" in kernels(ours, tokens, labels=tokens)) == (device == "cuda")
    assert (
        vars(po.revert(pickle.loads(pickle.dumps(ours)) if not checkpoints else ours)).keys()
        == vars(stock).keys()
    )


# From Jane Austen's Pride and Prejudice.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in "
    "want of a wife. However little known the feelings or views of such a man may be on his first entering a "
    "neighbourhood, this truth is so well fixed in the minds of the surrounding families."
)


def test_a_pretrained_language_model_has_its_own_loss_on_real_text(device, monkeypatch):
    if device == "cpu":  # so that the recipes run here too, on our functions' way back to torch
        monkeypatch.setattr("paddle_ops._foreign.probe.kernels", lambda *_: extension)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()
    except OSError:
        pytest.skip("distilgpt2 is not in the cache, and cannot be downloaded")
    tokens, changes = tokenizer(TEXT, return_tensors="pt").input_ids.to(device), []
    want = model(tokens, labels=tokens).loss.item()
    po.convert(model, report=changes.append)
    assert "skipped" not in {change.action for change in changes}
    assert sum(change.action == "fused" for change in changes) == model.config.n_layer + 1
    with po.override():
        assert model(tokens, labels=tokens).loss.item() == pytest.approx(want, rel=1e-5)
        assert bool(kernels(model, tokens)) == (device == "cuda")
    assert want < 5  # random weights give 10.8
