"""Fine-tunes distilgpt2 on Python's own manual, with Lightning.

pip install '.[torch]' lightning transformers
kps run -n 2 examples/lightning_gpt2.py [MODEL] [OUTPUT_DIRECTORY]
"""

import os
import pydoc_data.topics
import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from transformers import AutoModelForCausalLM, AutoTokenizer

import kps.torch  # noqa: F401 - The first line for kps.

NAME = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
OUTPUT = sys.argv[2] if len(sys.argv) > 2 else "fine-tuned"

text = pydoc_data.topics.topics["specialnames"]
tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text).input_ids[: 48 * 64]).view(48, 64)
rows = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)


class FineTuning(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch: dict[str, Any]) -> Any:
        self.log("loss", loss := self.model(**batch).loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), 5e-5)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="kps"),  # The second line for kps.
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(module := FineTuning(), torch.utils.data.DataLoader(rows, 4, shuffle=True))
if trainer.is_global_zero:
    module.model.save_pretrained(OUTPUT)
