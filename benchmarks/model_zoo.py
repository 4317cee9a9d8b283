"""Models with random weights, each from its inputs to one tensor. Needs the `bench` extra."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import paddle_ops as po


class Workload(NamedTuple):
    model: nn.Module
    inputs: list[Tensor]
    trains: bool = True
    autocast: bool = True  # in bfloat16


def vision(name: str, memory_format: torch.memory_format) -> Workload:
    from torchvision.models import get_model
    from torchvision.ops import StochasticDepth

    model = get_model(name).to(memory_format=memory_format)
    for module in model.modules():
        if isinstance(module, StochasticDepth):
            module.p = 0.0  # so that results can be compared
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()  # ViT's head starts as zeros, which would make every gradient zero
    return Workload(model, [torch.randn(32, 3, 224, 224).to(memory_format=memory_format)])


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(tokens).last_hidden_state


class Gpt2(nn.Module):
    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
        self.gpt2 = GPT2LMHeadModel(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gpt2(tokens, labels=tokens).loss


class Gpt2Decoder(nn.Module):
    """Takes tokens one at a time, with a cache. Returns the probabilities of the next."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.gpt2, self.softmax = GPT2LMHeadModel(GPT2Config()), nn.Softmax(-1)

    def forward(self, tokens: Tensor) -> Tensor:
        cache = None
        for token in tokens.split(1, 1):
            result = self.gpt2(token, past_key_values=cache, use_cache=True)
            cache, probabilities = result.past_key_values, self.softmax(result.logits)
        return probabilities


class Denoiser(nn.Module):
    """Predicts a gain for each band of each frame of speech."""

    def __init__(self, features: int = 65, bands: int = 32, hidden: int = 384) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, hidden), nn.Tanh())
        self.gru = nn.GRU(hidden, hidden, num_layers=3)
        self.gains = nn.Sequential(nn.Linear(hidden, bands), nn.Sigmoid())

    def forward(self, frames: Tensor) -> Tensor:
        return self.gains(self.gru(self.encoder(frames))[0])


class Policy(nn.Module):
    """Log-probabilities of actions over a rollout, whose state is zeroed where an episode ends."""

    def __init__(self, observations: int = 64, actions: int = 18, hidden: int = 256) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(observations, hidden), nn.ReLU(), nn.LayerNorm(hidden))
        self.gru = nn.GRU(hidden, hidden)
        self.head = nn.Sequential(nn.Linear(hidden, actions), nn.LogSoftmax(-1))

    def forward(self, observations: Tensor, resets: Tensor) -> Tensor:
        features = self.encoder(observations)
        if isinstance(self.gru, po.nn.GRU):
            return self.head(self.gru(features, resets=resets)[0])
        # torch's GRU has no resets, so it must be stepped.
        state, states = features.new_zeros(1, *features.shape[1:]), []
        for step, reset in zip(features.split(1), resets, strict=True):
            output, state = self.gru(step, state.masked_fill(reset[:, None], 0))
            states.append(output)
        return self.head(torch.cat(states))


class TextEncoder(nn.Module):
    """The encoder of torchaudio's Tacotron 2: convolutions, and a bidirectional LSTM on packed text."""

    def __init__(self) -> None:
        from torchaudio.models import Tacotron2

        super().__init__()
        model = Tacotron2()
        self.embedding, self.encoder = model.embedding, model.encoder.eval()  # which turns off its dropout
        self.encoder.lstm.train()  # cuDNN has no backward pass otherwise

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        return self.encoder(self.embedding(tokens).transpose(1, 2), lengths)


class SpeechRater(nn.Module):
    """torchaudio's SQUIM, whose dual-path LSTMs estimate three measures of speech quality."""

    def __init__(self) -> None:
        from torchaudio.models import squim_objective_base

        super().__init__()
        self.squim = squim_objective_base()

    def forward(self, waveforms: Tensor) -> Tensor:
        return torch.stack(self.squim(waveforms))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "swin_t": lambda: vision("swin_t", torch.contiguous_format),
    "convnext_t": lambda: vision("convnext_tiny", torch.channels_last),
    "bert_base": lambda: Workload(Bert(), [torch.randint(30000, (32, 512))]),
    "vit_b": lambda: vision("vit_b_16", torch.contiguous_format),
    "gpt2": lambda: Workload(Gpt2(), [torch.randint(50000, (4, 1024))]),
    "gpt2_decoding": lambda: Workload(
        Gpt2Decoder().bfloat16().eval(), [torch.randint(50000, (1, 16))], trains=False, autocast=False
    ),
    "denoiser": lambda: Workload(Denoiser(), [torch.randn(2000, 128, 65)], autocast=False),
    "tacotron2": lambda: Workload(
        TextEncoder(), [torch.randint(148, (32, 180)), torch.linspace(180, 40, 32).long()], autocast=False
    ),
    "squim": lambda: Workload(SpeechRater().eval(), [torch.randn(4, 64000)], trains=False, autocast=False),
    "policy": lambda: Workload(
        Policy(), [torch.randn(128, 64, 64), torch.rand(128, 64) < 0.02], autocast=False
    ),
}
