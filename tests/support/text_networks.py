"""Builds tiny text networks with random weights, and synthetic texts whose topics have disjoint vocabularies."""

from itertools import cycle, islice

import numpy as np
import pytest

from tests.support.image_networks import LAYER_CONFIG, VIT_CONFIG, build_network, save_network, transformers

TOPICS = {
    f"topic{index} thing{index}": [f"topic{index}", f"thing{index}", f"other{index}", f"more{index}"]
    for index in range(8)
}
COMMON_WORDS = ["please", "the", "my", "help", "query", "passage"]
TOKEN_VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *COMMON_WORDS,
    *(word for words in TOPICS.values() for word in words),
]


def generate_sentences(count, seed=0):
    """Return `count` pairs of `(text, topic)`, cycling through the topics."""
    rng = np.random.default_rng(seed)
    return [
        (" ".join([*rng.choice(COMMON_WORDS[:4], 2), *rng.choice(TOPICS[topic], 6)]), topic)
        for topic in islice(cycle(TOPICS), count)
    ]


def make_tokenizer():
    return transformers.BertTokenizer({token: index for index, token in enumerate(TOKEN_VOCABULARY)})


def save_sentence_model(directory, dims=48, seed=0, pooling="mean", max_sequence_length=32, **prompts):
    """Save a BERT network in `directory/bare` and its sentence-transformers model in `directory/model`.

    Return the path of the second as a backbone name.
    """
    sentence_transformers = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    network = build_network(
        "BertModel", {**LAYER_CONFIG, "hidden_size": dims, "vocab_size": len(TOKEN_VOCABULARY)}, seed
    )
    network.embeddings.word_embeddings.weight.data *= 20  # so that token embeddings outweigh position embeddings
    network.save_pretrained(directory / "bare")
    make_tokenizer().save_pretrained(directory / "bare")
    pipeline = [
        modules.Transformer(str(directory / "bare"), max_seq_length=max_sequence_length),
        modules.Pooling(dims, pooling),
    ]
    model = sentence_transformers.SentenceTransformer(modules=pipeline, device="cpu", **prompts)
    model.save(str(directory / "model"), create_model_card=False)
    return str(directory / "model")


def save_dual_encoder(directory, class_name="SiglipModel"):
    """Save an image-text network with its tokenizer, and return its backbone name and the network."""
    text_config = {**LAYER_CONFIG, "vocab_size": len(TOKEN_VOCABULARY), "max_position_embeddings": 12}
    text_config |= {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    network = build_network(class_name, {"vision_config": VIT_CONFIG, "text_config": text_config})
    tokenizer = make_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(directory)
    return save_network(network, directory), network
