"""Tests catalogs of texts, and text search over images, using tiny networks with random weights."""

import csv
import io
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image

import zerobit
from tests.support.synthetic import make_text_embedding_dataset
from tests.support.text_networks import TOPICS, generate_sentences, save_dual_encoder, save_sentence_model
from tests.support.thread_server import serve_in_thread
from zerobit import Dataset, InvalidInput
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog, Client, file_operations
from zerobit_service.catalog import encoder_pool
from zerobit_service.catalog.lifecycle.reencoding import FeatureReencoder
from zerobit_service.errors import Conflict, SwapBlocked
from zerobit_service.store.writer import CatalogWriter

CLASS_NAMES = list(TOPICS)
TEXTS, LABELS = map(list, zip(*generate_sentences(240), strict=True))
IDS = [f"t{row}" for row in range(len(TEXTS))]


class InProcessWorker:
    """Replaces `WorkerProcess`, which takes seconds to import its libraries. The e2e tests use real workers."""

    def call(self, function, *args):
        return function(*args)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def in_process_workers(monkeypatch):
    monkeypatch.setattr(encoder_pool, "WorkerProcess", InProcessWorker)
    monkeypatch.setattr(file_operations, "WorkerProcess", InProcessWorker)


def train_text_model(directory, **options):
    dataset = zerobit.dataset_of_texts(
        TEXTS, classes=CLASS_NAMES[:5], backbone=save_sentence_model(directory, **options)
    )
    return zerobit.train(dataset, hash="itq")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_text_model(tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def wider_model(tmp_path_factory):
    return train_text_model(tmp_path_factory.mktemp("second"), dims=64, seed=1)


def predict_class(catalog, text):
    return catalog.classify(text=text)["predictions"][0]["class"]


def test_texts_are_accepted_as_items_queries_and_class_descriptions(catalog, model):
    catalog.upsert(IDS, texts=TEXTS)
    catalog.upsert(["odd", "bare"], [None, np.ones(48)], texts=['a "quoted"\n\N{SNOWMAN} <b>', None])
    assert catalog.get_item("odd")["text"] == 'a "quoted"\n\N{SNOWMAN} <b>'
    assert "text" not in catalog.get_item("bare")
    hit = catalog.search(text=TEXTS[9], k=1)["hits"][0]
    assert (hit["id"], hit["text"], hit["distance"]) == ("t9", TEXTS[9], 0)
    codes = [result["code"] for result in catalog.encode_batch(texts=TEXTS[:3])["results"]]
    assert codes == [item["code"] for item in catalog.list_items(3)["items"]]
    assert codes[0] == model.encode(zerobit.embed_texts(model, TEXTS[:1])).tobytes().hex()

    draft_hits = catalog.search(text="other5 more5", class_name="unsaved", k=20)["hits"]
    assert {LABELS[IDS.index(hit["id"])] for hit in draft_hits} == {CLASS_NAMES[5]}
    assert catalog.put_class(CLASS_NAMES[5])["text"] == CLASS_NAMES[5]
    assert catalog.put_class("six", text="more6 other6", texts=TEXTS[6:7])["predicted_from"] == ["text", "examples"]
    catalog.put_classes([{"name": "seven", "items": ["t7", "t15"]}])
    assert [predict_class(catalog, text) for text in TEXTS[29:32]] == [CLASS_NAMES[5], "six", "seven"]

    info = catalog.info()
    assert (info["start"], info["texts"], info["words"], info["named_attributes"]) == ("collection", True, True, False)
    for call, pattern in (
        (lambda: catalog.upsert(["a", "b"], texts=["my", " \n"]), "Item 1 .*text is empty"),
        (lambda: catalog.upsert(["a"], np.ones((1, 48)), texts=["my"]), "got features and text"),
        (lambda: catalog.classify(text="my " * 30_000), "longer than the limit of 64 KiB"),
        (lambda: catalog.put_class("a", {"red": True}), "trained without attributes"),
        (lambda: catalog.propose("red"), "no named attributes"),
    ):
        with pytest.raises(InvalidInput, match=pattern):
            call()


def search_ids(catalog, text, **options):
    return [hit["id"] for hit in catalog.search(text=text, **options)["hits"]]


def test_rare_exact_matches_come_first_and_follow_every_write(catalog):
    catalog.upsert(IDS, texts=TEXTS, metadata=[{"odd": row % 2} for row in range(len(IDS))])
    catalog.upsert(
        ["a", "b"], texts=[f"{TEXTS[0]} (INV-48213)", f"{TEXTS[1]} inv 99999 48213"], metadata=[{}, {"odd": 1}]
    )
    query = f"{TEXTS[4]} inv-48213?"
    semantic_hits = catalog.search(text=query, mode="semantic", k=300)["hits"]
    hits = catalog.search(text=query)["hits"]
    assert (hits[0]["id"], hits[1:]) == ("a", [hit for hit in semantic_hits if hit["id"] != "a"][:9])
    assert hits[0] | {"score": pytest.approx(hits[0]["score"] - 1, abs=1e-5)} in semantic_hits
    assert catalog.search_batch(texts=["my", query])["results"][1]["hits"][0]["id"] == "a"
    assert search_ids(catalog, "48213", k=1, filter={"odd": 1}) == ["b"]
    assert "a" not in search_ids(catalog, query, max_distance=hits[0]["distance"] - 1)
    assert catalog.search(text=query, rerank=False) == catalog.search(text=query, rerank=False, mode="semantic")
    catalog.upsert(["a"], texts=["my 77777"])
    assert search_ids(catalog, "48213", mode="keyword") == ["b"]
    catalog.delete_items(["b"])
    assert search_ids(catalog, "48213 77777", mode="keyword") == ["a"]
    catalog.upsert(["long"], texts=[f"{TEXTS[0]} 77777"])
    assert search_ids(catalog, "77777", mode="keyword") == ["a", "long"]


def test_unreadable_texts_are_stored_and_reported_but_belong_to_no_class(catalog, tmp_path, caplog):
    texts = {"thai": "ลืมรหัสผ่าน", "emoji": "\N{THUMBS UP SIGN}!", "mixed": f"{TEXTS[0]} \N{THUMBS UP SIGN}"}
    assert catalog.upsert([*IDS, *texts], texts=[*TEXTS, *texts.values()])["unreadable"] == ["thai", "emoji"]
    catalog.learn()
    for item_id, text in texts.items():
        is_unreadable = item_id != "mixed"
        for result in (catalog.classify(text=text), catalog.classify(item=item_id)):
            assert (result["predictions"][0]["probability"] == 0) == is_unreadable
            assert ("multilingual" in result.get("warning", "")) == is_unreadable
    hits = catalog.search(text=texts["thai"], mode="keyword")["hits"]
    assert [(hit["id"], hit["predicted"]["probability"], hit["predicted"]["novelty"]) for hit in hits] == [
        ("thai", 0, 1)
    ]
    class_hits = catalog.search(class_name=hits[0]["predicted"]["class"], k=1000)["hits"]
    assert {hit["id"] for hit in class_hits[-2:]} == {"thai", "emoji"}
    (tmp_path / "texts.csv").write_text("id,text\n" + "".join(f"{item_id},{texts[item_id]}\n" for item_id in texts))
    assert catalog.import_file(tmp_path / "texts.csv")["imported"] == 3
    assert "cannot read 2 of the texts, such as thai, emoji." in caplog.text


def test_keyword_search_ranks_by_rare_words_and_has_no_query_syntax(catalog):
    catalog.upsert(IDS, texts=TEXTS)
    catalog.upsert(["both", "rare", "syntax"], texts=["Zebra, my", "ZEBRA", "this OR that NEAR(x) can't"])
    hits = catalog.search(text="my zebra", mode="keyword", k=300)["hits"]
    assert [hit["id"] for hit in hits[:2]] == ["both", "rare"]
    assert {hit["id"] for hit in hits[2:]} == {id for id, text in zip(IDS, TEXTS, strict=True) if "my" in text.split()}
    for query in ("OR", 'near("x', "can't", "!that", "text:x | that & 'y", "that\\", "-that", "that* ^y %s ?"):
        assert search_ids(catalog, query, mode="keyword") == ["syntax"], query
    for query in ("zeb*", '"', "( )", "_"):
        assert search_ids(catalog, query, mode="keyword") == [], query
        assert len(search_ids(catalog, query)) == 10
    long_query = " ".join(map(str, range(1000, 1101)))
    assert len(search_ids(catalog, long_query)) == 10
    for options, pattern in (
        ({"text": long_query}, "up to 100 words, got 101"),
        ({"item": "t1"}, "needs a text"),
        ({"text": "my", "rerank": False}, "'rerank' must be true"),
        ({"text": "my", "shortlist": 5}, "Omit 'shortlist'"),
    ):
        with pytest.raises(InvalidInput, match=pattern):
            catalog.search(mode="keyword", **options)


@pytest.mark.parametrize("item_filter", [None, {"shard": 0}])
def test_keyword_hits_are_the_first_of_a_search_that_scores_every_match(local, item_filter):
    local.upsert(IDS, texts=TEXTS, metadata=[{"shard": row % 9} for row in range(len(IDS))])
    for query in ("my", *TEXTS[:5], " ".join(TEXTS[5].split()[:2])):
        all_hits = local.search(text=query, mode="keyword", k=1_000, filter=item_filter)["hits"]
        assert len(all_hits) > 3
        for k in (1, 3, 10):
            assert local.search(text=query, mode="keyword", k=k, filter=item_filter)["hits"] == all_hits[:k]


@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_bulk_deletion_and_replacement_leave_no_words_in_the_index(local, tmp_path, monkeypatch, is_rolled_back):
    def count_in_backup(word):
        local.backup(tmp_path / "backup")
        return (tmp_path / "backup").read_bytes().count(word)

    local.upsert(IDS[:100], texts=[f"{text} xylophonist" for text in TEXTS[:50]] + ["my quagga"] * 50)
    local.upsert(["last"], texts=["my wildebeest"])
    local.upsert(IDS[:50], texts=TEXTS[:50])
    assert count_in_backup(b"ylophonis") == 0
    if is_rolled_back:
        with monkeypatch.context() as patch:
            patch.setattr(CatalogWriter, "log_changes", lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                local.delete_items(IDS[50:100])
    else:
        local.delete_items(IDS[50:100])
    assert (count_in_backup(b"uagg") > 0) == is_rolled_back
    assert len(search_ids(local, "quagga", mode="keyword", k=100)) == 50 * is_rolled_back
    local.delete_item("last")  # a single deletion is secure again
    assert count_in_backup(b"ildebees") == 0


def test_backup_has_the_words_of_its_texts_and_none_of_an_erased_one(catalog, tmp_path):
    catalog.upsert(["kept", "erased"], texts=["my zebra", "my xylophonist"])
    catalog.delete_items(["erased"])
    catalog.backup(tmp_path / "backup")
    assert b"ylophonis" not in (tmp_path / "backup").read_bytes()
    Catalog.restore(tmp_path / "backup", tmp_path / "restored")
    with Catalog.open(tmp_path / "restored") as restored:
        assert search_ids(restored, "zebra xylophonist", mode="keyword") == ["kept"]


def test_duplicates_are_texts_with_mostly_the_same_word_pairs(local):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(50, size=10)) for _ in range(200)]
    copies = [f"Fwd: {text.upper()} thanks" for text in texts[:20]]
    local.upsert(range(223), texts=[*texts, *copies, "?!", "?! ", "!"], metadata=[{"row": row} for row in range(223)])
    local.upsert(["x", "y", "z"], np.r_[np.ones((2, 48)), -np.ones((1, 48))])
    expected = [*([str(row), str(row + 200)] for row in range(20)), ["220", "221"], ["x", "y"]]
    assert [group["ids"] for group in local.duplicates()["groups"]] == expected
    assert [group["ids"] for group in local.duplicates(min_overlap=0.9)["groups"]] == expected[20:]
    assert local.duplicates(filter={"row": {"$gte": 15}})["total"] == 6
    assert local.duplicates(0)["groups"][0]["size"] >= 200  # unknown words all have one code
    with pytest.raises(InvalidInput, match="either 'max_distance'"):
        local.duplicates(0, min_overlap=0.5)


def test_word_options_are_refused_without_texts(tmp_path, next_model):
    with Catalog.open(tmp_path, next_model) as catalog:
        for call in (lambda: catalog.search(text="my", mode="keyword"), lambda: catalog.duplicates(min_overlap=0.5)):
            with pytest.raises(InvalidInput, match="items are not texts"):
                call()


def test_explanation_lists_confirmed_examples_and_runner_up(local):
    local.upsert(IDS, texts=TEXTS)
    local.confirm([{"id": IDS[row], "class": LABELS[row]} for row in range(40) if row % 8 < 5])
    response = local.classify(item="t0", explain=True)
    top_class, second_class = (prediction["class"] for prediction in response["predictions"][:2])
    *examples, runner_up = response["explanation"]
    assert [example["class"] for example in examples] == [top_class] * 3 + [second_class]
    for example in examples:
        assert example["text"] == TEXTS[IDS.index(example["example"])]
        assert example["example"] != "t0"
    assert runner_up["runner_up"] == second_class
    assert runner_up["weight"] > 0


def test_text_table_import_skips_empty_text_and_round_trips(catalog, tmp_path, model):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [("a", TEXTS[0], 1, CLASS_NAMES[0]), ("b", "", 2, ""), ("c", TEXTS[2], 3, "")]
        csv.writer(file).writerows([("ID", "Text", "n", "label"), *rows])
    assert catalog.import_file(tmp_path / "a.csv", class_column="label")["skipped"] == ["b: the text is empty"]
    items = [(item["id"], item["text"], item["metadata"], item["class"]) for item in catalog.list_items()["items"]]
    assert items == [("a", TEXTS[0], {"n": 1}, CLASS_NAMES[0]), ("c", TEXTS[2], {"n": 3}, None)]

    catalog.export(tmp_path / "items.csv")
    assert [row["text"] for row in csv.DictReader((tmp_path / "items.csv").open())] == [TEXTS[0], TEXTS[2]]
    catalog.export(tmp_path / "items.parquet")
    catalog.backup(tmp_path / "all.backup")
    Catalog.restore(tmp_path / "all.backup", tmp_path / "restored")
    with (
        Catalog.open(tmp_path / "restored") as restored_catalog,
        Catalog.open(tmp_path / "other", model) as imported_catalog,
    ):
        imported_catalog.import_file(tmp_path / "items.parquet")
        assert restored_catalog.list_items() == imported_catalog.list_items() == catalog.list_items()


def test_swap_to_another_backbone_reembeds_texts(catalog, wider_model):
    catalog.upsert(IDS, texts=TEXTS)
    catalog.upsert(["bare"], np.ones((1, 48)))
    catalog.put_class("five", text="other5 more5")
    catalog.put_class("six", texts=TEXTS[6:7], items=["t14"])
    with pytest.raises(SwapBlocked, match=r"1 items .* that have no text"):
        catalog.swap_model(wider_model)
    report = catalog.swap_model(wider_model, drop=True)
    assert (report["items"], report["dropped_items"], report["dropped_examples"]) == (240, 1, [])
    item = catalog.get_item("t3", features=True)
    expected = zerobit.embed_texts(wider_model, TEXTS[3:4])
    np.testing.assert_allclose(item["features"], expected[0], atol=1e-4)
    assert item["code"] == wider_model.encode(expected).tobytes().hex()
    assert [predict_class(catalog, text) for text in TEXTS[21:23]] == ["five", "six"]
    assert catalog.get_class("six")["examples"] == 2


@pytest.mark.parametrize("is_migrated", [False, True])
def test_deleting_item_removes_its_text_from_class_examples(tmp_path, model, wider_model, is_migrated):
    secret = "my account number is 4111-SECRET"
    directory = tmp_path / "catalog"
    with Catalog.open(directory, model) as catalog:
        catalog.upsert(["private", "public"], texts=[secret, TEXTS[0]])
        if is_migrated:
            catalog.put_class("new", texts=[secret, TEXTS[0]])
        else:
            catalog.put_class("new", items=["private", "public"])
    if is_migrated:  # format 3 copied the items' texts into the class, as `texts` does
        with closing(sqlite3.connect(directory / "catalog.sqlite", autocommit=True)) as connection:
            connection.executescript(
                "DROP TABLE idempotency_keys; DROP TABLE lessons; UPDATE head SET format = 3; "
                "CREATE TABLE lessons (name TEXT PRIMARY KEY, content BLOB); "
                "DROP TABLE audit; DROP TABLE audit_items; DROP TABLE class_versions; DROP TABLE events; "
                "DROP TABLE event_changes; DROP TABLE previous_models; DROP TABLE deleted_items; "
                "DROP TABLE item_words; DROP TRIGGER item_words_insert; DROP TRIGGER item_words_delete; "
                "DROP TRIGGER item_words_update; DROP TABLE review_leases; ALTER TABLE items DROP COLUMN version; "
                "ALTER TABLE head DROP COLUMN audit_version; ALTER TABLE head DROP COLUMN policy_precision"
            )
    with Catalog.open(directory, migration_backup=False) as catalog:
        catalog.delete_item("private")
        catalog.backup(tmp_path / "after.backup")
        catalog.compact()
        assert catalog.get_class("new")["examples"] == 2
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"4111-SECRET" in path.read_bytes()] == []
    with Catalog.open(directory) as catalog:
        assert catalog.swap_model(wider_model, drop=True)["dropped_examples"] == ["new"]
        assert catalog.get_class("new")["examples"] == 1


def test_writes_during_backbone_swap_are_reembedded_or_dropped(local, wider_model, monkeypatch):
    local.upsert(IDS, texts=TEXTS)
    embed_missing_features = FeatureReencoder.embed_missing_features
    pending_writes = [lambda: local.upsert(["t0", "t1"], [None, np.ones(48)], texts=["more7", None])]

    def write_then_embed(self, *args):
        if pending_writes:
            pending_writes.pop()()
        return embed_missing_features(self, *args)

    monkeypatch.setattr(FeatureReencoder, "embed_missing_features", write_then_embed)
    assert local.swap_model(wider_model, drop=True)["items"] == len(local.list_items(1000)["items"]) == 239
    expected = zerobit.embed_texts(wider_model, ["more7"])[0]
    np.testing.assert_allclose(local.get_item("t0", features=True)["features"], expected, atol=1e-4)


def test_swap_is_blocked_if_new_model_cannot_embed_class_text(local, model):
    local.put_class("five", text="other5")
    features_only_model = zerobit.train(Dataset(zerobit.embed_texts(model, TEXTS)), hash="itq")
    with pytest.raises(SwapBlocked, match="cannot read the texts that describe the classes 'five'"):
        local.swap_model(features_only_model, same_features=True)


def test_retraining_on_confirmations_makes_classes_seen(tmp_path):
    dataset = make_text_embedding_dataset(rows_per_class=40)
    unlabeled_dataset = replace(dataset, labels=None, split=None)
    with Catalog.open(tmp_path, zerobit.train(unlabeled_dataset, hash="itq")) as catalog:
        catalog.upsert(list(map(str, range(1200))), dataset.features)
        rows = np.flatnonzero(np.arange(1200) % 40 < 15)
        catalog.confirm([{"id": str(row), "class": dataset.class_names[dataset.labels[row]]} for row in rows])
        result = catalog.retrain(unlabeled_dataset, force=True)
        assert result["trained_rows"] + result["tested_rows"] == 450
        assert len(result["swap"]["now_seen"]) == 30
        assert (catalog.info()["start"], catalog.info()["classes"]) == ("words", 30)
        assert catalog.model.space.cluster_prototypes is not None


def test_text_search_ranks_images_like_the_backbone(tmp_path):
    rng = np.random.default_rng(0)
    images = []
    (tmp_path / "photos").mkdir()
    for index in range(40):
        buffer = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).save(buffer, "PNG")
        images.append(buffer.getvalue())
        (tmp_path / "photos" / f"{index:02}.png").write_bytes(images[-1])
    dataset = zerobit.load_dataset(tmp_path / "photos", backbone=save_dual_encoder(tmp_path / "net")[0])
    model = zerobit.train(dataset, hash="itq")
    expected = np.argsort(-l2_normalize(dataset.features) @ zerobit.embed_texts(model, ["my topic1"], as_words=True)[0])
    with Catalog.open(tmp_path / "catalog", model) as catalog, serve_in_thread(catalog) as url, Client(url) as client:
        client.upsert(list(map(str, range(40))), images=images)
        hit_rows = [int(hit["id"]) for hit in client.search(text="my topic1", k=40)["hits"]]
        assert np.corrcoef(np.argsort(hit_rows), np.argsort(expected))[0, 1] > 0.7  # the network is random
        client.put_class("topic2")
        client.confirm([{"id": str(hit_rows[0]), "class": "topic2"}])
        assert [
            int(hit["id"]) for hit in client.search_batch(texts=["my topic1"], k=40)["results"][0]["hits"]
        ] == hit_rows
        with pytest.raises(InvalidInput, match="not trained on texts"):
            client.upsert(["a"], texts=["my topic1"])


def test_serving_process_embeds_texts_without_importing_torch(model, tmp_path):
    model.save(tmp_path / "model.zb")
    script = (
        "import sys; from zerobit_service import Catalog; catalog = Catalog.open('catalog', 'model.zb');"
        "print(catalog.classify(text='topic1')['predictions'][0]['class'], 'torch' in sys.modules); catalog.close()"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == f"{CLASS_NAMES[1]} False\n"


def test_examples_are_listed_and_removed_with_their_texts(catalog, wider_model):
    catalog.upsert(IDS[:4], texts=TEXTS[:4])
    catalog.put_class("mine", texts=TEXTS[4:6], items=IDS[:2])
    examples = catalog.list_examples("mine")["examples"]
    expected = [(None, TEXTS[4]), (None, TEXTS[5]), (IDS[0], TEXTS[0]), (IDS[1], TEXTS[1])]
    assert [(example["item"], example["text"]) for example in examples] == expected
    with pytest.raises(Conflict):
        catalog.remove_examples("mine", [0], if_version=0)
    assert catalog.remove_examples("mine", [0, 3])["examples"] == 2
    catalog.swap_model(wider_model)  # which embeds the remaining texts again
    assert {example["text"] for example in catalog.list_examples("mine")["examples"]} == {TEXTS[5], TEXTS[0]}


def test_uploaded_table_is_previewed_and_imported_once(local):
    def upload(content, **options):
        return httpx.post(
            f"{url}/v1/import", params={"filename": "../my tickets.csv"} | options, content=content
        ).json()

    content = f"Body;Topic\n{TEXTS[0]};{LABELS[0]}\nลืมรหัสผ่าน;\n"
    with serve_in_thread(local) as url:
        preview = upload(content, preview=True)["preview"]
        assert (preview["columns"], preview["rows"][0]) == (["Body", "Topic"], [TEXTS[0], LABELS[0]])
        assert preview["error"].startswith("../my tickets.csv")
        assert "../my tickets.csv has only" in upload(content, text_column="absent")["error"]["message"]
        assert "Expected a table" in upload(content, filename="a.h5")["error"]["message"]
        for _ in range(2):
            response = upload(content, text_column="Body", id_column="none", class_column="Topic")
        assert (response["imported"], response["left_out"], len(response["warnings"])) == (2, [], 1)
        upload(f"text\n{TEXTS[1]}")
    assert [item["class"] for item in local.list_items()["items"]] == [LABELS[0], None, None]
