"""Reading features and labels from every supported file format."""

import shutil
import tracemalloc

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
import scipy.io

from tests.support.chunks import concatenate_chunk_features
from tests.support.matfiles import save_mat
from tests.support.synthetic import make_synthetic_dataset
from zerobit import InvalidInput, load_dataset
from zerobit.data.feature_readers import open_features

MATRIX = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)  # more than one chunk
DATASET_WITH_3_DIMS = make_synthetic_dataset(dims=3)


def write_parquet(path, columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def write_hdf5(path, rows):
    with h5py.File(path, "w") as file:
        file["train/vectors"] = rows


def write_shards(directory, rows):
    directory.mkdir()
    (directory / "_SUCCESS").touch()
    for index, shard in enumerate(np.array_split(rows, 12)):
        np.save(directory / f"part_{index}.npy", shard)


WRITERS_BY_FILE_NAME = {
    "plain.npy": np.save,
    "by-column.npy": lambda path, x: np.save(path, np.asfortranarray(x, dtype=">f8")),
    "unnamed.npz": np.savez,
    "compressed.npz": lambda path, x: np.savez_compressed(path, other=x[:2], features=x),
    "by-column.npz": lambda path, x: np.savez(path, np.asfortranarray(x)),
    "bare.csv": lambda path, x: np.savetxt(path, x, delimiter=","),
    "header.tsv": lambda path, x: np.savetxt(path, x, delimiter="\t", header="a\tb\tc"),
    "spaces.txt": np.savetxt,
    "pandas.csv": lambda path, x: np.savetxt(path, x, delimiter=",", header="0,1,2", comments=""),
    "indexed.csv": lambda path, x: np.savetxt(
        path, np.c_[np.arange(len(x)), x], "%.9g", delimiter=",", header=",0,1,2", comments=""
    ),
    "commas.csv": lambda path, x: path.write_text("\n".join(";".join(map(str, row)) for row in x).replace(".", ",")),
    "columns.parquet": lambda path, x: write_parquet(path, dict(zip("abc", x.T, strict=True))),
    "lists.parquet": lambda path, x: write_parquet(path, {"price": x[:, 0], "clip": list(x)}),
    "pooled.npy": lambda path, x: np.save(path, x[:, :, None, None]),
    "tokens.npy": lambda path, x: np.save(path, x[:, None]),
    "bare.csv.gz": lambda path, x: np.savetxt(path, x, delimiter=","),
    "lines.jsonl": lambda path, x: path.write_text("".join(f'{{"v": {row}}}\n\n' for row in x.tolist())),
    "lists.csv": lambda path, x: path.write_text("v,n\n" + "".join(f'"{row}",1\n' for row in x.tolist())),
    "printed.csv": lambda path, x: path.write_text("".join(f"[ {'  '.join(map(str, row))}]\n" for row in x)),
    "tensor.parquet": lambda path, x: write_parquet(
        path, {"year": np.ones(len(x)), "t": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(x[:, None])}
    ),
    "plain.safetensors": lambda path, x: safetensors.numpy.save_file({"small": x[:2].copy(), "e": x}, path),
    "plain.fvecs": lambda path, x: np.c_[np.full(len(x), x.shape[1], "<i4").view("<f4"), x].tofile(path),
    "nested.h5": write_hdf5,
    "shards": write_shards,
    "v5.mat": lambda path, x: save_mat(path, {"data": x}, "5"),
    "v73.mat": lambda path, x: save_mat(path, {"data": x}, "7.3"),
    "v5-by-column.mat": lambda path, x: save_mat(path, {"features": x.T}, "5"),
    "v73-by-column.mat": lambda path, x: save_mat(path, {"features": x.T}, "7.3"),
}


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
def test_every_format_yields_same_features(tmp_path, name):
    WRITERS_BY_FILE_NAME[name](tmp_path / name, MATRIX)
    reader = open_features(tmp_path / name, DATASET_WITH_3_DIMS)
    assert not reader.item_table.roles.has_explicit_ids
    assert reader.row_count in (None, 5000)
    assert [item_id for chunk in reader for item_id in chunk.ids] == [str(row) for row in range(5000)]
    np.testing.assert_array_equal(concatenate_chunk_features(reader), MATRIX, strict=True)


@pytest.mark.parametrize(
    "name", ["plain.npy", "compressed.npz", "lists.parquet", "v5.mat", "v73.mat", "plain.safetensors", "nested.h5"]
)
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_file_error_names_file(tmp_path, name, kept_fraction):
    path = tmp_path / name
    WRITERS_BY_FILE_NAME[name](path, MATRIX)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InvalidInput, match=f"Cannot read .*{name}"):
        concatenate_chunk_features(open_features(path))


@pytest.mark.parametrize("name", ["plain.npy", "unnamed.npz", "v73.mat"])
def test_large_file_is_streamed_in_bounded_memory(tmp_path, name):
    matrix = np.ones((200_000, 32), np.float32)
    WRITERS_BY_FILE_NAME[name](tmp_path / name, matrix)
    reader = open_features(tmp_path / name)
    tracemalloc.start()
    row_count = sum(len(chunk.ids) for chunk in reader)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == len(matrix)
    assert peak_bytes < matrix.nbytes / 5


def test_id_column_supplies_ids(tmp_path):
    (tmp_path / "a.csv").write_text("x,ID,y,label\n1,007,2,cat\n3,8,4,dog\n")
    write_parquet(tmp_path / "a.parquet", {"id": ["007", "8"], "embedding": [[1, 2], [3, 4]]})
    np.savez(tmp_path / "a.npz", ids=["007", "8"], features=[[1, 2], [3, 4]])
    for path in tmp_path.iterdir():
        reader = open_features(path)
        (chunk,) = reader
        assert (reader.item_table.roles.has_explicit_ids, chunk.ids, chunk.features.tolist()) == (
            True,
            ["007", "8"],
            [[1, 2], [3, 4]],
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3\n4,oops,6\n", "row 3, column 'b': expected a number, got 'oops'"),
        ("1,2,3\n4,5\n7,8,9\n", "row 2, column 3: expected a number, got an empty cell"),
        ("1,2\n4,5,6\n7,8,9\n", "row 1"),
        ("1,2,oops\n4,5,6\n7,8,9\n", "row 1, column 3"),
        ("1,2,3\n4,nan,6\n", "row 2, column 2"),
        ("1,2\n3,4\n", "Expected 3 values per row"),
        ("a,b,c\n", "holds no feature vectors"),
    ],
)
def test_invalid_csv_error_gives_location_or_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        concatenate_chunk_features(open_features(tmp_path / "a.csv", DATASET_WITH_3_DIMS))


def test_labels_join_class_table_by_name(tmp_path):
    (tmp_path / "table.csv").write_text("class,legs\nsnake,0\nPolar Bear,4\nhen,2\n")
    (tmp_path / "data.csv").write_text("x,class,split\n1,hen,Train\n2,polar_bear,train\n3,Hen,test\n4,snake,test\n")
    dataset = load_dataset(tmp_path / "data.csv", tmp_path / "table.csv")
    assert dataset.attributes[dataset.labels, 0].tolist() == [2, 4, 2, 0]
    assert dataset.split.tolist() == ["train", "train", "test_seen", "test_unseen"]

    np.save(tmp_path / "data.npy", MATRIX[:2])
    for labels, message in [
        ("hen\nsnaek", "no row for 'snaek'.*did you mean 'snake'"),
        ("1\n2", "by name"),
        ("hen", "1 rows for 2 items"),
    ]:
        (tmp_path / "labels.txt").write_text(labels)
        with pytest.raises(InvalidInput, match=message):
            load_dataset(tmp_path / "data.npy", tmp_path / "table.csv", labels=tmp_path / "labels.txt")


def test_numeric_labels_resolve_to_awa_classes(tmp_path, data_dir):
    np.savetxt(tmp_path / "features.txt", MATRIX[:3])
    (tmp_path / "labels.txt").write_text("3\n1\n3\n")
    dataset = load_dataset(tmp_path / "features.txt", data_dir / "awa-text", labels=tmp_path / "labels.txt")
    assert [dataset.class_names[label] for label in dataset.labels] == ["killer+whale", "antelope", "killer+whale"]


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_xlsa17_directory_loads_from_either_matlab_version(tmp_path, version):
    features = MATRIX[:6].astype(np.float64)
    images = {"features": features.T, "labels": np.array([2, 1, 3, 1, 2, 3]), "image_files": list("abcdef")}
    save_mat(tmp_path / "res101.mat", images, version)
    splits = {"trainval_loc": [1, 2, 4], "test_seen_loc": [5], "test_unseen_loc": [3, 6]}
    table = {"allclasses_names": ["ox", "émeu", "yak"], "original_att": np.array([[10.0, 20, 30], [-1, 50, 60]])}
    save_mat(
        tmp_path / "att_splits.mat", table | {key: np.array(rows, np.uint16) for key, rows in splits.items()}, version
    )
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.features, features)
    assert [dataset.class_names[label] for label in dataset.labels] == ["émeu", "ox", "yak", "ox", "émeu", "yak"]
    assert dataset.split.tolist() == ["train", "train", "test_unseen", "train", "test_seen", "test_unseen"]
    np.testing.assert_equal(dataset.attributes, [[10, np.nan], [20, 50], [30, 60]])


@pytest.mark.parametrize(
    ("name", "seen_count", "unseen_count"), [("AWA2", 40, 10), ("CUB", 150, 50), ("SUN", 645, 72), ("APY", 20, 12)]
)
def test_xlsa17_splits_match_published_class_counts(tmp_path, data_dir, name, seen_count, unseen_count):
    shutil.copy(data_dir / "xlsa17" / name / "att_splits.mat", tmp_path)
    with pytest.raises(InvalidInput, match=r"not res101\.mat"):
        load_dataset(tmp_path)
    published = scipy.io.loadmat(tmp_path / "att_splits.mat", simplify_cells=True)
    rows = [published[key].astype(int) - 1 for key in ("trainval_loc", "test_seen_loc", "test_unseen_loc")]
    labels = np.arange(sum(map(len, rows))) % seen_count + 1
    labels[rows[0]] = np.arange(len(rows[0])) % seen_count + 1
    labels[rows[2]] = np.arange(len(rows[2])) % unseen_count + seen_count + 1
    save_mat(tmp_path / "res101.mat", {"features": np.stack([labels, -labels]), "labels": labels}, "5")
    dataset = load_dataset(tmp_path)
    assert (dataset.seen.sum(), (~dataset.seen).sum()) == (seen_count, unseen_count)
    assert dataset.get_labeled_rows("test_unseen").tolist() == sorted(rows[2])
    np.testing.assert_array_equal(dataset.features[:, 0], dataset.labels + 1)
