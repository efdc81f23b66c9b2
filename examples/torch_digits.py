"""Trains a plain PyTorch network on handwritten digits, on any number of workers.

kps run -n 2 examples/torch_digits.py
kps run -n 3 --min-workers 1 --max-restarts 9 examples/torch_digits.py  # kill any worker
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kps

EPOCHS, BATCH = 10, 128


def main() -> None:
    kps.init()  # Before any tensor is on a GPU, so that each worker gets its own.
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    train = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), BATCH, shuffle=True)
    test = DataLoader(TensorDataset(images[held_out], labels[held_out]), BATCH)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loop = kps.Loop(model, optimizer)
    for _ in loop.epochs(EPOCHS):
        for x, y in loop.batches(train):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The gradients are the mean by now.
            optimizer.step()

    for x, y in loop.batches(test):
        loop.log(accuracy=(model(x.to(device)).argmax(1).cpu() == y).float().mean())
    if kps.rank() == 0:
        print(f"Test accuracy with {kps.size()} worker(s): {loop.logs['accuracy']:.4f}")


if __name__ == "__main__":
    main()
