"""Fine-tunes MiniLM to classify the texts of a CSV file. Needs the `models` extra."""

import argparse
import csv

import fluxlet as fl
from fluxlet import data, losses, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", help="a UTF-8 file whose first line names the columns text and label")
parser.add_argument("--delimiter", default=",")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--output", default="classifier", help="a folder for the trained model")
options = parser.parse_args()

with open(options.csv, encoding="utf-8-sig", newline="") as file:
    reader, rows = csv.DictReader(file, delimiter=options.delimiter, strict=True), []
    for row in filter(lambda row: any(row.values()), reader):
        rows.append(tuple((row.get(column) or "").strip() for column in ("text", "label")))
        if None in row or not all(rows[-1]):  # The key None holds cells that have no column.
            parser.error(f"line {reader.line_num} needs a text and a label (--delimiter?): {row}")
if len(labels := sorted({label for _, label in rows})) < 2:
    parser.error(f"{options.csv} needs two labels or more; it has {labels}")


def encoded(text, label):
    batch = model.preprocess([text], max_length=256)
    return batch["ids"][0], batch["mask"][0], labels.index(label)


def loss(model, ids, mask, classes):
    logits = model(ids, mask)
    return losses.cross_entropy(logits, classes), {"accuracy": losses.accuracy(logits, classes)}


fl.seed(0)
model = fl.models.load(options.model, classes=len(labels))
model.labels = tuple(labels)
train, held_out = (
    data.DataLoader(part, 16, shuffle=True, collate=data.pad(), bucket_by=lambda e: len(e[0]))
    for part in data.split_obs([encoded(*row) for row in rows], 0.8, shuffle=True)
)
trainer = fl.Trainer(model, loss, optim.AdamW(1e-4))
trainer.fit(train, epochs=options.epochs)
print(f"{len(rows)} texts of {labels}; accuracy {trainer.evaluate(held_out)['accuracy']:.1%}")
fl.models.save(options.output, model)
