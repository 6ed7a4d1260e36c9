"""A complete dataset and its randomly initialized extractors, small enough to build in a second."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from tests.scenes import draw_scenes


def build_set_flags(**settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


FLOAT32_FLAGS = ["--device", "cpu", "--precision", "float32"]
SMALL_MODEL_FLAGS = [*build_set_flags(width=16, node_width=8, batch_size=18, epochs=3, warmup_epochs=1), *FLOAT32_FLAGS]
# With a tiny val split, the head of a `fast` run would be fitted a weight of 0.
HEAD_FLAGS = build_set_flags(head_weight=0.3)


def make_vit(directory, seed=0):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(seed)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=4, num_attention_heads=2, image_size=48, patch_size=4)
    Dinov2Model(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"crop_size": {"height": 48, "width": 48}}')
    return directory


def make_bert(directory, text, seed=0):
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(seed)
    words = sorted(set(re.findall("[a-z]+", text)) - {"triangle"})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", "tri", "##angle", *words]
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(vocabulary), initializer_range=0.2, **sizes)).save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(vocabulary))
    return directory


def make_dual_encoder(directory, text, family="siglip", seed=0, noise=0.05):
    """Save a toy SigLIP or CLIP with a 16-token context in `directory`.

    Like SigLIP 2's, its tokenizer does not lowercase. With a larger `noise`, its embeddings vary enough between inputs
    to train adapters.
    """
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.manual_seed(seed)
    words = ["<pad>", "<eos>", "<unk>", ",", *sorted(set(re.findall("[a-z]+", text)))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0, "vocab_size": len(words)}
    towers = {
        "text_config": {**sizes, **ids, "max_position_embeddings": 16},
        "vision_config": {**sizes, "image_size": 48, "patch_size": 6},
    }
    processor = {"size": {"height": 48, "width": 48}, "resample": 2, "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    if family == "clip":
        model = transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=12))
        processor |= {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}, "resample": 3}
    else:
        model = transformers.SiglipModel(transformers.SiglipConfig(**towers))
    for weight in model.parameters():  # Make every bias nonzero, and every norm differ from the identity.
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


@dataclass(frozen=True)
class TinyDataset:
    """21 train, 3 val and 6 test images, with three captions each. BERT splits "triangle" into two tokens."""

    directory: Path
    image_directory: Path
    captions: Path
    vit: Path
    bert: Path
    store: Path

    @classmethod
    def make(cls, directory, run_cli_json):
        image_directory, captions = draw_scenes(directory, 30)
        vit, bert = make_vit(directory / "vit"), make_bert(directory / "bert", captions.read_text())
        dataset = cls(directory, image_directory, captions, vit, bert, directory / "store")
        run_cli_json(*dataset.build_image_command(image_directory, dataset.store))
        run_cli_json(*dataset.build_text_command(captions, dataset.store))
        return dataset

    def build_image_command(self, image_directory, store):
        return [
            "extract-images",
            image_directory,
            "--out",
            store,
            "--detector",
            "grid",
            "--weights",
            self.vit,
            *build_set_flags(shard_size=8),
        ]

    def build_text_command(self, captions, store):
        return ["extract-text", captions, "--out", store, "--encoder", self.bert, *build_set_flags(shard_size=32)]


def has_equal_checkpoints(run, other_run):
    """Return True if the checkpoints of `run` and `other_run` are bitwise equal, including the optimizer state."""
    from safetensors.numpy import load_file

    def read_checkpoint_bytes(directory):
        files = directory.glob("*/*st.safetensors")
        return {(file.parent.name, file.name, key): x.tobytes() for file in files for key, x in load_file(file).items()}

    assert read_checkpoint_bytes(run)
    return read_checkpoint_bytes(run) == read_checkpoint_bytes(other_run)
