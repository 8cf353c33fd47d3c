"""Fine-tuning against `transformers.Trainer`: `python -m benchmarks.finetuning DATASET`.

Both sides train the same layers of one encoder on the same context and option tokens, and score the dev split.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import cyclopts
import torch
import transformers

from phmr.corpus.records import Split
from phmr.experiments.fitting import create_encoder
from phmr.models.reasoners.transformer import TransformerReasoner, freeze_lower_layers
from phmr.stages.status import get_run_status
from phmr.stages.workspace import Workspace
from phmr.store.snapshots import save_snapshot
from phmr.training.examples import encode_questions
from phmr.training.trainer import fit_network


def _tokenize_pairs(network: TransformerReasoner, examples: Any) -> list[dict[str, Any]]:
    """Return the rows of a multiple-choice dataset, with one context-option sequence per option."""
    rows = []
    for index, label in enumerate(examples.targets.tolist()):
        example = examples.build_example(index)
        context = network.tokenize_context(example)
        options = network.tokenize_options(example.options)
        row = {"input_ids": [[*context, *option] for option in options], "label": label}
        if getattr(network.encoder.config, "type_vocab_size", 0) > 1:
            row["token_type_ids"] = [[0] * len(context) + [1] * len(option) for option in options]
        rows.append(row)
    return rows


def _run_trainer(workspace: Workspace, network: TransformerReasoner, train: Any, dev: Any) -> float:
    """Train with `transformers.Trainer` at its fastest settings, and return the dev accuracy."""
    settings = workspace.settings
    model = transformers.AutoModelForMultipleChoice.from_pretrained(
        settings.model.transformer, ignore_mismatched_sizes=True, dtype=torch.float32
    )
    freeze_lower_layers(model.base_model, settings.model.trained_layers)
    for name, module in model.named_modules():
        if name.endswith("pooler"):
            module.requires_grad_(True)
        if isinstance(module, torch.nn.Dropout):
            module.p = settings.model.dropout
    train_rows = _tokenize_pairs(network, train)
    dev_rows = sorted(_tokenize_pairs(network, dev), key=lambda row: max(map(len, row["input_ids"])))

    class LengthGroupedTrainer(transformers.Trainer):
        """The stock length grouping would measure the number of options, not their token counts."""

        def _get_train_sampler(self, *_: Any) -> Any:
            lengths = [max(map(len, row["input_ids"])) for row in train_rows]
            return transformers.trainer_pt_utils.LengthGroupedSampler(settings.train.batch_size, lengths=lengths)

    arguments = transformers.TrainingArguments(
        str(workspace.root / "trainer"),
        num_train_epochs=settings.train.epochs,
        per_device_train_batch_size=settings.train.batch_size,
        learning_rate=settings.train.learning_rate,
        warmup_steps=settings.train.warmup,
        weight_decay=settings.train.weight_decay,
        optim="adamw_torch_fused",
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForMultipleChoice(network.tokenizer)
    trainer = LengthGroupedTrainer(model, arguments, collator, train_rows)
    trainer.train()
    output = trainer.predict(dev_rows)
    return float((output.predictions.argmax(1) == output.label_ids).mean())


def main(dataset: Path, *overrides: str) -> None:
    """Time one epoch on the text of `dataset`. `overrides` are `key=value` settings of the `finetune` preset."""
    with tempfile.TemporaryDirectory() as directory:
        defaults = ["train.epochs=1", "model.with_evidence=false", "modalities=dialogue,behavior"]
        workspace = Workspace.open(directory, "finetune", overrides=[*defaults, *overrides])
        settings = workspace.settings
        status = get_run_status(workspace, dataset)
        save_snapshot(workspace.results, status.inputs.dataset)
        status.plan.tokenizers[0].run(workspace)
        records = status.inputs.folds[0]
        view = status.plan.main.view
        encoder = create_encoder(workspace, status.plan.folds[0], settings.model, view.modalities)

        def encode_split(split: Split) -> Any:
            return encode_questions(workspace, encoder, records, records.labelled(split), view, {})[0]

        train = encode_split("train")
        dev = encode_split("dev")

        def build_network() -> TransformerReasoner:
            torch.manual_seed(0)
            return TransformerReasoner(settings=settings.model, sizes=encoder.get_sizes(view.modalities, train))

        def run_phmr(network: TransformerReasoner) -> float:
            state = fit_network(network.to(train.device), train, dev, settings.train, workspace.root / "checkpoints")
            return (state.best_dev_logits.argmax(1) == dev.targets).float().mean().item()

        sides = {"phmr": run_phmr, "Trainer": lambda network: _run_trainer(workspace, network, train, dev)}
        for name, run_side in sides.items():
            network = build_network()
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            accuracy = run_side(network)
            seconds = f"{time.perf_counter() - start_time:.0f} s, {time.process_time() - start_cpu_time:.0f} CPU-s"
            print(f"{name}: {seconds}; accuracy {accuracy:.1%} on {len(dev)} dev questions", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
