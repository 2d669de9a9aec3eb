import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.tables.forms import clean_frame
from torchmc.tables import TableError, open_table, read_table


def part(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True)


@pytest.mark.parametrize("keys", [[], ["team"], ["label", "team"]])
def test_a_folder_reads_as_the_clean_table_and_is_copied_as_one_file(tmp_path, keys):
    frame, folder = clean_frame(), tmp_path / "day=1"
    for half in (frame[:20], frame[20:]):
        pq.write_to_dataset(pa.Table.from_pandas(half), folder, partition_cols=keys)
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.parquet.crc").write_text("crc")
    found = read_table(folder, list(frame))
    assert found.sort_values("income").to_dict("list") == frame.sort_values("income").to_dict(
        "list"
    )
    open_table(folder, ["income"]).write_with(tmp_path / "out.parquet", "new", found.income.values)
    assert read_table(tmp_path / "out.parquet").to_dict("list") == {
        **found.to_dict("list"),
        "new": found.income.tolist(),
    }


def test_parts_may_differ_and_hold_their_own_keys(tmp_path):
    until = datetime.datetime(9999, 12, 31)
    part(tmp_path / "t/k=1/n=2/a.parquet", k=[1], x=[None])
    part(tmp_path / "t/k=2/n=__HIVE_DEFAULT_PARTITION__/a.parquet", k=[2], x=["a"], until=[until])
    open_table(tmp_path / "t", ["x"]).write_with(tmp_path / "out.parquet", "new", np.ones(2))
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "k": [1, 2],
        "x": [None, "a"],
        "until": [None, until],
        "n": [2, None],
        "new": [1, 1],
    }


def test_a_folder_that_is_not_one_table_is_refused(tmp_path):
    with pytest.raises(TableError, match="holds no Parquet file"):
        read_table(tmp_path)
    part(tmp_path / "a.parquet", x=[1])
    part(tmp_path / "b.parquet", x=["a"])
    with pytest.raises(TableError, match="Field x has incompatible types"):
        read_table(tmp_path)
    (tmp_path / "c.csv").write_text("x\n1\n2\n3\n4\n")
    with pytest.raises(TableError, match=r"only Parquet files.*c\.csv"):
        read_table(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(TableError, match=r"Delta.*export it as Parquet"):
        read_table(tmp_path)
