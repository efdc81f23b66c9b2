"""Fine-tunes distilgpt2 on Python's own manual, with Hugging Face's Trainer.

pip install '.[torch]' accelerate transformers
kps run -n 2 examples/trainer_gpt2.py [MODEL] [OUTPUT_DIRECTORY]
"""

import pydoc_data.topics
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import kps.torch  # noqa: F401 - The first line for kps.

NAME = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
OUTPUT = sys.argv[2] if len(sys.argv) > 2 else "fine-tuned"

text = pydoc_data.topics.topics["specialnames"]
tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text).input_ids[: 48 * 64]).view(48, 64)
rows = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)

torch.distributed.init_process_group("kps")  # The second line for kps.
arguments = TrainingArguments(
    OUTPUT,
    per_device_train_batch_size=4,
    num_train_epochs=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(AutoModelForCausalLM.from_pretrained(NAME), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
