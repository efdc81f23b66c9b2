"""A small GPT on the letters of a dictionary, in a `kps.Loop`."""

import gzip
import os
import sys
import time
from typing import Any

import torch
from torch import nn

import kps
from benchmarks.chaos_worker import say

TEXT = "/usr/share/dictd/gcide.dict.dz"
LETTERS, LENGTH, WIDTH, BATCH = 96, 64, 128, 48


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(LETTERS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        block = nn.TransformerEncoderLayer(
            WIDTH, 4, 512, 0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(
            block, 4, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.scores = nn.Linear(WIDTH, LETTERS)

    def forward(self, text: Any) -> Any:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        states = self.blocks(self.letters(text) + self.places.weight, mask, is_causal=True)
        return self.scores(states)


def main(seconds_for_each_row: float) -> None:
    """Each forward pass is drawn out to that time, as on a machine of its own."""
    say("pid", os.getpid())
    torch.manual_seed(0)
    with gzip.open(TEXT) as file:
        letters = bytearray(b" ".join(file.read(8 << 20).split()))
    text = torch.frombuffer(letters, dtype=torch.uint8).long().clip(32, 127) - 32
    loader = torch.utils.data.DataLoader(text.unfold(0, LENGTH + 1, LENGTH), BATCH, shuffle=True)
    model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    loop = kps.Loop(model, optimizer)
    for _ in loop.epochs(1000):
        for rows in loop.batches(loader):
            due = time.monotonic() + seconds_for_each_row * len(rows)
            say("begin", loop.step, time.monotonic(), kps.size(), loop.logs.get("loss"))
            scores = model(rows[:, :-1]).flatten(0, 1)
            loop.log(loss=(loss := nn.functional.cross_entropy(scores, rows[:, 1:].flatten())))
            time.sleep(max(0, due - time.monotonic()))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main(float(sys.argv[1]))
