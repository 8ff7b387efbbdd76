"""The workloads' models. They are small, so that two cores can train each of them many times."""

import os

import torch
from torch import nn

from benchmarks.time_to_quality.datasets import CLICK_FIELDS, CLICK_IDS, ENCODER, VOCABULARY, WINDOW


class WordTransformer(nn.Module):
    """Its output layer is its embedding."""

    def __init__(self, width: int = 80):
        super().__init__()
        self.words = nn.Parameter(0.05 * torch.randn(VOCABULARY, width))
        self.positions = nn.Parameter(0.02 * torch.randn(WINDOW, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.embedding(words, self.words) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(WINDOW), is_causal=True)
        return self.norm(hidden) @ self.words.T


class WordLstm(nn.Module):
    def __init__(self, width: int = 64):
        super().__init__()
        self.words, self.lstm = nn.Embedding(VOCABULARY, width), nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.words(words))[0])


class Encoder(nn.Module):
    """A pretrained BERT of two layers with a new head. With a LoRA `rank`, only adapters and the head are trained."""

    def __init__(self, classes: int, rank: int = 0):
        super().__init__()
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import BertModel, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        # Without dropout, runs on the same batches differ only by their trainer.
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        offline = "WORKER_INDEX" in os.environ  # A simulated host reaches no hub.
        self.bert = BertModel.from_pretrained(ENCODER, add_pooling_layer=False, local_files_only=offline, **no_dropout)
        self.bert.train()
        if rank:
            inject_adapter_in_model(LoraConfig(r=rank, target_modules=["query", "value", "dense"]), self.bert)
        self.head = nn.Linear(self.bert.config.hidden_size, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.bert(tokens, attention_mask=tokens != 0).last_hidden_state.mean(1))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int):
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride), nn.ReLU(), *_convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def residual_cnn() -> nn.Module:
    blocks = [ResidualBlock(16, 32, 2), ResidualBlock(32, 64, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*_convolution(1, 16, 3, 1), nn.ReLU(), *blocks, *head)


class ClickModel(nn.Module):
    def __init__(self, width: int = 16):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(0.01 * torch.randn(CLICK_IDS, width), freeze=False, sparse=True)
        self.top = nn.Sequential(nn.Flatten(), *tabular_mlp(CLICK_FIELDS * width, 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.top(self.table(ids))


def tabular_mlp(inputs: int = 49, outputs: int = 10) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))
