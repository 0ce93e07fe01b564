"""Tests reading text tables, and embedding texts with the configuration in the backbone's checkpoint."""

import csv
import json
import subprocess
import sys
from itertools import batched, chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zerobit
from tests.support.chunks import concatenate_chunk_features
from tests.support.image_networks import (
    SAMPLE_IMAGES,
    TEXT_TOWER_CONFIG,
    VIT_CONFIG,
    build_network,
    save_network,
    torch,
    transformers,
)
from tests.support.text_networks import generate_sentences, make_tokenizer, save_dual_encoder, save_sentence_model
from zerobit import InvalidInput
from zerobit.common.names import convert_name_to_text
from zerobit.data.class_tables import read_class_table
from zerobit.data.feature_readers import ItemTable, open_features
from zerobit.encoders import EncoderInput, create_encoder, describe_backbone
from zerobit.encoders.text import encoder
from zerobit.encoders.text.chunks import split_texts
from zerobit.encoders.text.tokenization import TextFormat
from zerobit.io.column_values import read_text_column
from zerobit.io.item_roles import ExpectedInput
from zerobit.model.networks import l2_normalize

ROWS = [("Where is my card, please?", "lost"), ('He said "no"; why', ""), ("two\nlines", "fees")]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("backbone"))


def embed_texts(source, input_type, *texts):
    outputs = create_encoder(source).embed([EncoderInput(input_type, text) for text in texts])
    return np.array([output.features for output in outputs])


def read_rows(path, *roles):
    table, column_roles = ItemTable.open(path, {}, ExpectedInput())
    columns_by_role = {"text": column_roles.text_columns[0], "label": column_roles.label_column}
    columns = [read_text_column(table, columns_by_role[role]) for role in roles]
    return list(zip(*columns, strict=True))


def write_table(path, rows, header=("text", "class"), preamble_rows=(), **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows([*preamble_rows, header, *rows])
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ";"},
        {"delimiter": "\t"},
        {"header": (" Text", "LABEL")},
        {"preamble_rows": [["Tickets, May"], []]},
    ],
)
def test_csv_dialects_and_headers_give_the_same_rows(options, tmp_path):
    assert read_rows(write_table(tmp_path / "a.csv", ROWS, **options), "text", "label") == ROWS


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_parquet_and_excel_give_the_same_rows(suffix, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["text", "intent"]).assign(year=2020).replace("", None)
    path = tmp_path / f"a{suffix}"
    write_frame = frame.to_parquet if suffix == ".parquet" else frame.to_excel
    write_frame(path, index=False)
    assert read_rows(path, "text", "label") == ROWS


@pytest.mark.parametrize(("name", "header_line"), [("a.txt", ""), ("a.txt", "text\n"), ("a.csv", "Text\n")])
def test_single_text_column_keeps_commas(name, header_line, tmp_path):
    lines = ["Hello, my card is lost", "Yes, it is, thanks", "No, 2 of them"]
    (tmp_path / name).write_text(header_line + "\n\n".join(lines))
    assert read_rows(tmp_path / name, "text") == [(line,) for line in lines]


def test_numeric_table_with_text_column_is_read_as_features(tmp_path):
    pd.DataFrame({"text": ["a", "b"], "embedding": [[1.0, 2.0], [3.0, 4.0]]}).to_parquet(tmp_path / "vectors.parquet")
    pd.DataFrame({"text": ["a", "b"], "x": [1, 3], "y": [2, 4]}).to_parquet(tmp_path / "columns.parquet")
    (tmp_path / "rows.txt").write_text("one 1 2\ntwo 3 4\n")
    for name in ("vectors.parquet", "columns.parquet", "rows.txt"):
        assert concatenate_chunk_features(open_features(tmp_path / name)).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InvalidInput, match="holds texts, and only a model trained on texts"):
        open_features(write_table(tmp_path / "a.csv", ROWS))
    with pytest.raises(InvalidInput, match=r"only 'message', 'class'.*'text_column' option"):
        zerobit.load_dataset(write_table(tmp_path / "a.csv", ROWS, ("message", "class")))


@pytest.mark.parametrize("text_column", ["subject, Body", ["Subject", "Body"]])
def test_several_text_columns_make_one_text(text_column, backbone, tmp_path):
    rows = [("help", "my", "a"), ("", "the", "b"), ("", "", "a"), ("please", "", "b")]
    path = write_table(tmp_path / "a.csv", rows, ("Body", "Subject", "class"), [["Tickets, May"]])
    dataset = zerobit.load_dataset(path, backbone=backbone, text_column=text_column)
    assert dataset.texts == ("my\nhelp", "the", "please")
    assert dataset.labels.tolist() == [0, 1, 1]
    np.testing.assert_allclose(dataset.features, embed_texts(dataset.source, "text", *dataset.texts), atol=1e-5)


def test_fasttext_lines_are_refused(backbone, tmp_path):
    (tmp_path / "a.txt").write_text("__label__lost my card\n__label__fees help\n")
    with pytest.raises(InvalidInput, match="__label__ prefix"):
        zerobit.load_dataset(tmp_path / "a.txt", backbone=backbone)


def test_class_table_accepts_only_names_or_descriptions(tmp_path):
    (tmp_path / "a.txt").write_text("lost card\n\nrefund, partial\nfees\n")
    (tmp_path / "b.csv").write_text("Class\nlost card\nfees\n")
    (tmp_path / "c.csv").write_text('name,Description\nlost card,"gone, or stolen"\nfees,\n')
    assert read_class_table(tmp_path / "a.txt").names == ("lost card", "refund, partial", "fees")
    assert read_class_table(tmp_path / "b.csv").names == ("lost card", "fees")
    assert read_class_table(tmp_path / "c.csv").descriptions == ("gone, or stolen", "")
    (tmp_path / "a.txt").write_text("fees\nFees\n")
    with pytest.raises(InvalidInput, match="'Fees' is already in row 1"):
        read_class_table(tmp_path / "a.txt")
    names = ["001.Blue_Jay", "cardLost", "3.5 inch", "_"]
    assert list(map(convert_name_to_text, names)) == ["Blue Jay", "card Lost", "3.5 inch", "_"]


def test_load_dataset_keeps_partial_labels_and_skips_invalid_texts(backbone, tmp_path, caplog):
    rows = [("topic0 my", "Lost_Card"), ("", "fees"), ("topic1", ""), ("x" * 70_000, "fees"), ("topic2", "fees")]
    (tmp_path / "classes.csv").write_text("class,description\nlost card,thing0\nnew,\n")
    dataset = zerobit.load_dataset(write_table(tmp_path / "a.csv", rows), tmp_path / "classes.csv", backbone)
    assert (dataset.class_names, dataset.class_texts) == (("Lost_Card", "new", "fees"), ("thing0", "new", "fees"))
    assert dataset.labels.tolist() == [0, -1, 2]
    np.testing.assert_allclose(
        dataset.features, embed_texts(dataset.source, "text", "topic0 my", "topic1", "topic2"), atol=1e-5
    )
    np.testing.assert_allclose(dataset.words[:1], embed_texts(dataset.source, "words", "thing0"), atol=1e-5)
    assert "1: the text is empty" in caplog.text
    assert "3: the text is longer than the limit of 64 KiB" in caplog.text


@pytest.mark.parametrize(
    ("prompts", "item_prompt", "query_prompt"),
    [
        ({}, "", ""),
        ({"prompts": {"query": "query ", "passage": "passage "}}, "passage ", "query "),
        ({"prompts": {"any": "help "}, "default_prompt_name": "any"}, "help ", "help "),
    ],
)
def test_encoder_uses_checkpoint_pooling_prompts_and_max_length(prompts, item_prompt, query_prompt, tmp_path):
    source = describe_backbone(save_sentence_model(tmp_path, pooling="cls", max_sequence_length=8, **prompts))
    from transformers import AutoModel

    network = AutoModel.from_pretrained(tmp_path / "bare").eval()
    words = " ".join(text for text, _ in generate_sentences(3)).split()
    truncating_source = {key: value for key, value in source.items() if key != "chunked"}  # as in an older model
    for input_type, prompt in (("text", item_prompt), ("words", query_prompt)):
        chunks = list(batched(words, 6 - len(prompt.split()), strict=False))
        tokens = make_tokenizer()([prompt + " ".join(chunk) for chunk in chunks], padding=True, return_tensors="pt")
        expected = network(**tokens).last_hidden_state[:, 0].detach().numpy()
        truncated = embed_texts(truncating_source, input_type, " ".join(words), "my")
        np.testing.assert_allclose(truncated[0], expected[0], atol=1e-4)
        pooled = embed_texts(source, input_type, " ".join(words), "my")
        np.testing.assert_allclose(
            l2_normalize(pooled[0]), l2_normalize(np.array(list(map(len, chunks))) @ expected), atol=1e-4
        )
        np.testing.assert_allclose(pooled[1], truncated[1], atol=1e-4)


def make_text_format():
    return TextFormat(make_tokenizer().backend_tokenizer.to_str(), 32, 1, 0, {})


@given(
    st.lists(st.sampled_from(["my", "help,", "x" * 120, "a.b.c.d.e.f.g", "\n\n", "\n", "\N{SNOWMAN}"]), max_size=60),
    st.integers(1, 12),
)
def test_chunks_fit_the_limit_and_keep_every_token(parts, max_token_count):
    tokenizer, text = make_tokenizer(), " ".join(["the", *parts])
    chunks = split_texts(make_text_format(), ["my", text], max_token_count)
    token_lists = [tokenizer.tokenize(chunk) for chunk in chunks.texts[1:]]
    assert max(map(len, token_lists)) <= max_token_count
    assert list(chain(*token_lists)) == tokenizer.tokenize(text)
    assert np.add.reduceat(chunks.weights, chunks.offsets[:-1]) == pytest.approx([1, 1], abs=1e-5)


def test_repeated_sentence_of_a_long_text_counts_once():
    texts = ["please help. " * 20 + "my topic1\n\nplease help.", "my. my."]
    assert split_texts(make_text_format(), texts, 30).texts == ["please help. my topic1", "my. my."]


def test_short_paragraph_counts_as_much_as_a_chunk_of_a_long_one():
    chunks = split_texts(make_text_format(), ["my my\n\n" + "please " * 60 + "\n \n" + "help " * 8], 30)
    assert chunks.weights * 3.25 == pytest.approx([0.25, 1, 1, 1])


def test_changed_config_and_plain_transformer_are_rejected(tmp_path):
    directory = save_sentence_model(tmp_path)
    source = describe_backbone(directory)
    config_path = Path(directory, "1_Pooling", "config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"pooling_mode": "cls"}))
    encoder._load_cached_network.cache_clear()
    with pytest.raises(InvalidInput, match="not those the model was trained with"):
        embed_texts(source, "text", "my")
    with pytest.raises(InvalidInput, match="specifies how to pool"):
        describe_backbone(str(tmp_path / "bare"))


@pytest.mark.parametrize(("class_name", "padding"), [("SiglipModel", "max_length"), ("CLIPModel", False)])
def test_dual_encoder_text_embeddings_match_transformers(class_name, padding, tmp_path):
    directory, network = save_dual_encoder(tmp_path, class_name)
    source = describe_backbone(directory)
    queries = ["my topic1", "please help the thing2 " * 9]
    for text, embedding in zip(queries, embed_texts(source, "words", *queries), strict=True):
        tokens = make_tokenizer()([text], padding=padding, truncation=True, max_length=12, return_tensors="pt")
        expected = (
            network(input_ids=tokens["input_ids"], pixel_values=torch.zeros(1, 3, 64, 64)).text_embeds[0].detach()
        )
        np.testing.assert_allclose(embedding / np.linalg.norm(embedding), expected, atol=1e-4)


def test_text_tower_without_pooler_cannot_embed_text(tmp_path):
    config = {
        "vision_config": VIT_CONFIG | {"model_type": "vit"},
        "text_config": TEXT_TOWER_CONFIG | {"model_type": "bert"},
    }
    network = build_network("VisionTextDualEncoderModel", config)
    make_tokenizer().save_pretrained(tmp_path)
    assert create_encoder(describe_backbone(save_network(network, tmp_path))).can_embed_text()
    network.text_model.pooler = None
    assert not create_encoder(describe_backbone(save_network(network, tmp_path))).can_embed_text()


def test_tokenizer_without_vocabulary_is_not_used(tmp_path):
    text_directory = save_sentence_model(tmp_path / "text")
    image_directory, _ = save_dual_encoder(tmp_path / "image")
    for directory in (text_directory, image_directory):
        Path(directory, "tokenizer.json").unlink()
    with pytest.raises(InvalidInput, match=r"lacks its tokenizer's vocabulary, such as vocab\.txt"):
        describe_backbone(text_directory)
    assert not create_encoder(describe_backbone(image_directory)).can_embed_text()


@pytest.fixture
def siglip_checkpoint(tmp_path):
    """The directory and network of a SigLIP 1 checkpoint, and its SentencePiece model."""
    sentencepiece = pytest.importorskip("sentencepiece")
    directory, network = save_dual_encoder(tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    corpus = iter(text for text, _ in generate_sentences(50))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=corpus, model_prefix=tmp_path / "spiece", vocab_size=30, minloglevel=2
    )
    transformers.SiglipTokenizer(str(tmp_path / "spiece.model")).save_pretrained(directory)
    return directory, network, sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))


def test_siglip_1_embeds_text_with_sentencepiece_model(siglip_checkpoint):
    directory, network, processor = siglip_checkpoint
    token_ids = processor.encode("my help")
    token_ids += [processor.eos_id()] * (12 - len(token_ids))
    expected = network.get_text_features(input_ids=torch.tensor([token_ids])).pooler_output.detach()
    np.testing.assert_allclose(embed_texts(describe_backbone(directory), "words", "My help!"), expected, atol=1e-4)


@pytest.mark.parametrize("module", ["sentencepiece", "google.protobuf"])
def test_error_names_missing_tokenizer_dependency(siglip_checkpoint, module):
    script = f"""
import sys
sys.modules[{module!r}] = None
from zerobit.encoders import describe_backbone, create_encoder
create_encoder(describe_backbone({siglip_checkpoint[0]!r})).can_embed_text()
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert stderr.rstrip().endswith("run: pip install sentencepiece protobuf"), stderr


def test_top_level_images_are_unlabeled_and_classes_get_text_embeddings(tmp_path):
    (tmp_path / "photos" / "topic1").mkdir(parents=True)
    for image, name in zip(SAMPLE_IMAGES, ("a.png", "b.png", "topic1/c.png"), strict=True):
        image.save(tmp_path / "photos" / name)
    (tmp_path / "names.txt").write_text("topic0\ntopic1\n")
    dataset = zerobit.load_dataset(tmp_path / "photos", tmp_path / "names.txt", save_dual_encoder(tmp_path / "net")[0])
    assert (dataset.class_names, dataset.labels.tolist(), dataset.words.shape) == (
        ("topic0", "topic1"),
        [-1, -1, 1],
        (2, 16),
    )


def test_backbone_option_adds_text_embeddings_to_feature_file(backbone, tmp_path):
    dataset = zerobit.dataset_of_texts(*zip(*generate_sentences(16), strict=True), backbone=backbone)
    np.savez(tmp_path / "a.npz", features=dataset.features, labels=dataset.labels, class_names=dataset.class_names)
    assert zerobit.load_dataset(tmp_path / "a.npz").words is None
    np.testing.assert_allclose(
        zerobit.load_dataset(tmp_path / "a.npz", backbone=backbone).words, dataset.words, atol=1e-5
    )
    np.save(tmp_path / "narrow.npy", dataset.features[:, :5])
    with pytest.raises(InvalidInput, match=r"have 5 values a row, but those of .* have 48"):
        zerobit.load_dataset(tmp_path / "narrow.npy", backbone=backbone)


def test_batching_by_token_count_preserves_input_order(backbone):
    source = describe_backbone(str(backbone))
    texts = [" ".join([text] * (1 + index % 4)) for index, (text, _) in enumerate(generate_sentences(150))]
    expected = np.concatenate([embed_texts(source, "text", text) for text in texts])
    np.testing.assert_allclose(embed_texts(source, "text", *texts), expected, atol=1e-4)
