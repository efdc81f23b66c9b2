"""Fine-tunes distilgpt2 on Python's own manual, with Accelerate.

pip install '.[torch]' accelerate transformers
kps run -n 2 examples/accelerate_gpt2.py [MODEL] [OUTPUT_DIRECTORY]
"""

import pydoc_data.topics
import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

import kps.torch  # noqa: F401 - The first line for kps.

NAME = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
OUTPUT = sys.argv[2] if len(sys.argv) > 2 else "fine-tuned"

text = pydoc_data.topics.topics["specialnames"]
tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text).input_ids[: 48 * 64]).view(48, 64)
rows = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)

torch.distributed.init_process_group("kps")  # The second line for kps.
accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME).train()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    accelerator.backward(loss := model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"Loss: {accelerator.gather(loss.detach()).mean():.4f}")
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(OUTPUT)
