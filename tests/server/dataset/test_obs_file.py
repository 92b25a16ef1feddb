import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.settings import JoinedTable
from cellfeed_server.dataset.joins import join_table
from tests.support import Server, labels, whole, write_files


def test_a_url_is_refused_without_its_login_or_query():
    with pytest.raises(DataError, match=r"127\.0\.0\.1/labels\.csv.*local file") as caught:
        join_table(
            JoinedTable(path="https://me:secret@127.0.0.1/labels.csv?signature=secret"), None, [], set(), None, None
        )
    assert "secret" not in str(caught.value)


@pytest.mark.filterwarnings("ignore::cellfeed.Warning")
def test_a_table_gives_the_right_column_or_is_refused(tmp_path):
    cells = write_files(data := tmp_path / "data", [4, 4])
    table = pd.DataFrame({"feed_name": cells.obs_names, "feed_source": np.repeat(["part0.h5ad", "part1.h5ad"], 4)})
    table["cluster"], table["age"] = [*"0120121", "unknown"], [*map(str, range(40, 47)), "unknown"]
    table.to_csv(tmp_path / "cells.csv", index=False)
    table.loc[4:, "feed_name"] += "-1"
    table.to_csv(tmp_path / "suffixed.csv", index=False)
    (tmp_path / "donors.csv").write_text("donor,sex\nd1,F\n")
    tables = {name: tmp_path / f"{name}.csv" for name in ("cells", "suffixed")}
    tables["donors"] = {"path": tmp_path / "donors.csv", "on": "donor"}
    with Server(datasets={name: {"paths": [data], "obs_file": [one]} for name, one in tables.items()}) as server:
        assert labels(*whole(server.address, "cells", obs=["cluster"]), "cluster") == list(table["cluster"])
        for name, column, cause in [
            ("cells", "age", "'unknown' makes it labels"),
            ("suffixed", "cluster", r"none of its rows for 'part1\.h5ad'"),
            ("donors", "sex", "none of its rows matches"),
        ]:
            assert whole(server.address, name, obs=["kind"])[0].n_cells == 8
            with pytest.raises(cellfeed.Error, match=cause):
                whole(server.address, name, obs=[column])
