"""Fine-tunes DistilBERT with LoRA to classify texts. The weights come from Hugging Face.

pip install '.[tensorflow,examples,fine-tuning]'
kps run -n 2 examples/fine_tuning.py                     # topics of Python's own docstrings
kps run -n 2 examples/fine_tuning.py --data reviews.csv  # with the columns text and label
"""

import argparse
import importlib
import inspect

import keras
import keras_hub
import numpy as np
import pandas as pd

import kps

TOPICS = {
    "numbers": "cmath decimal fractions math random statistics",
    "networks": "ftplib http.client imaplib ipaddress smtplib socket",
    "files": "glob os.path pathlib shutil tarfile tempfile zipfile",
}


def docstrings() -> pd.DataFrame:
    """The first line of each docstring in some modules, labelled with the module's topic."""
    rows = []
    for topic, names in TOPICS.items():
        for module in map(importlib.import_module, names.split()):
            members = [member for name, member in vars(module).items() if name[0] != "_"]
            members += [x for kind in filter(inspect.isclass, members) for x in vars(kind).values()]
            texts = (member.__doc__ for member in filter(inspect.isroutine, members))
            rows += [(text.strip().splitlines()[0], topic) for text in texts if text]
    return pd.DataFrame(rows, columns=["text", "label"]).drop_duplicates("text", keep=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a CSV file with the columns text and label")
    parser.add_argument("--preset", default="hf://distilbert/distilbert-base-uncased")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16, help="longer texts are cut")
    parser.add_argument("--save", help="a .keras file for the result")
    options = parser.parse_args()

    kps.init()
    frame = docstrings()
    if options.data:
        frame = pd.read_csv(options.data, usecols=["text", "label"], dtype=str, na_filter=False)
    # With a seed, so that every worker has the same order and the same held-out part.
    frame = frame.sort_values(["text", "label"]).sample(frac=1, random_state=0)
    labels, classes = pd.factorize(frame["label"].str.strip())
    texts, held_out = frame["text"].tolist(), len(frame) // 5
    train_texts, train_labels = kps.shard((texts[held_out:], labels[held_out:]))

    model = keras_hub.models.TextClassifier.from_preset(options.preset, num_classes=len(classes))
    model.preprocessor.sequence_length = options.tokens
    model.backbone.enable_lora(rank=4)  # Only the adapters and the head train, and so travel.
    model.compile(
        optimizer=kps.DistributedOptimizer(keras.optimizers.AdamW(1e-3)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(
        train_texts,
        train_labels,
        batch_size=max(1, 32 // kps.size()),
        epochs=options.epochs,
        callbacks=[
            kps.callbacks.BroadcastGlobalVariablesCallback(0),
            kps.callbacks.MetricAverageCallback(),
        ],
        verbose=2 if kps.rank() == 0 else 0,
    )

    guesses = kps.predict(model, texts[:held_out], verbose=0).argmax(axis=1)
    if kps.rank() == 0:
        print(f"Held-out accuracy: {np.mean(guesses == labels[:held_out]):.4f}")
        if options.save:
            model.save(options.save)


if __name__ == "__main__":
    main()
