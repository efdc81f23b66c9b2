"""The examples for the Trainer, Accelerate and Lightning reach the weights that they do on Gloo."""

import pytest
import torch
from harness.tasks import KPS, ROOT
from torch.testing import assert_close

ENV = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("tiny")
    config = GPT2Config(
        vocab_size=384, n_embd=16, n_layer=1, n_head=2, tokenizer_class="ByT5Tokenizer"
    )
    GPT2LMHeadModel(config).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return folder


def without_kps(source):
    lines = [line for line in source.splitlines() if "line for kps" in line]
    assert len(lines) == 2 and source.count("kps") == 5  # One is in its command.
    kept = lines[1].replace("kps", "gloo") if "Strategy" in lines[1] else ""
    return source.replace(lines[0], "").replace(lines[1], kept)


@pytest.mark.parametrize("model", ["tiny", "distilbert/distilgpt2"])
@pytest.mark.parametrize("trainer", ["trainer_gpt2.py", "accelerate_gpt2.py", "lightning_gpt2.py"])
def test_example(site, request, tmp_path, trainer, model):
    from transformers import AutoModelForCausalLM

    model = request.getfixturevalue(model) if model == "tiny" else model
    example, plain = ROOT / "examples" / trainer, tmp_path / "plain.py"
    plain.write_text(without_kps(example.read_text()))
    ours = site.start(
        [*KPS, "run", "-n", 2, "--servers", 1, example, model, tmp_path / "kps"], **ENV
    )
    assert "summed 0 bytes" not in ours.succeeds()
    torchrun = [KPS[0], "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={site.port()}"]
    site.start([*torchrun, plain, model, tmp_path / "gloo"], **ENV).succeeds()
    first, *results = (
        AutoModelForCausalLM.from_pretrained(each).state_dict()
        for each in (model, tmp_path / "kps", tmp_path / "gloo")
    )
    assert_close(*results, rtol=0, atol=0)
    assert not any(torch.equal(first[name], results[0][name]) for name in first)
