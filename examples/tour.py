"""A tour of the library. Run `phmr demo --out show` first, and then this script in the same directory."""

import pandas as pd

import phmr

dataset = phmr.load_dataset("show")
question = dataset.labelled("test")[0]
print(f"{len(dataset.questions)} questions. One masks {question.start} to {question.end} s of {question.clip}.")

# The question's visible context: lines of text, and rows of features.
features = phmr.load_features("show", preset="demo")
scene = phmr.visible_context(dataset, question, features)
for line in scene.dialogue:
    print(f"  {line.start:4.1f} s  {line.speaker}: {line.text}")
visible_rows = features[question.clip].values[list(scene.windows)]
print(f"{len(visible_rows)} of {len(features[question.clip].values)} video windows are visible.")

# Query the last run's model about an unseen character.
model = phmr.load_model()
options = ["Ana joins others in the garden.", "Ana slips behind in the garden."]
for traits in ("ENFP", "INFP"):
    prediction = model.ask(options, person="Ana", traits=traits, before=["Bo: The roses need water."])
    print(f"As an {traits}: {options[prediction.answer]} ({prediction.probabilities[prediction.answer]:.0%})")

# The paper's table 5, with and without personality.
study = phmr.study("show", preset="demo", overrides={"study.tables": [5], "study.seeds": 1, "modalities": ["dialogue"]})
table = pd.DataFrame(study.tables["table-5"]).set_index("Model")
print(table[["Accuracy", "95% low", "95% high"]].round(1))
