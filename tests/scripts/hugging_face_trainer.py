import sys

import torch
from transformers import Trainer, TrainingArguments

import kps


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


kps.init()
rows = kps.shard(torch.utils.data.StackDataset(x=torch.ones(32, 2)))
arguments = TrainingArguments(sys.argv[1], use_cpu=True, report_to=[], save_strategy="no")
Trainer(Model(2, 1), arguments, train_dataset=rows).train()
