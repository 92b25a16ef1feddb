import pytest

from cellfeed_proto.errors import DataError
from cellfeed_server.dataset.obs_file import ObsFile


def test_a_url_is_refused_without_its_login_or_query():
    with pytest.raises(DataError, match=r"127\.0\.0\.1/labels\.csv.*local file") as caught:
        ObsFile("https://me:secret@127.0.0.1/labels.csv?signature=secret", None, [], set())
    assert "secret" not in str(caught.value)
