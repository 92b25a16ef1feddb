"""An operator can see who is there, and how far each trainer has come."""

import getpass
from itertools import islice

import cellfeed
from cellfeed import RemoteDataset
from tests.support import eventually, run


def test_status_follows_the_trainer_and_not_the_read_ahead(atlas):
    client, name = cellfeed.connect(atlas.address), 'sweep [red]"7"'

    def shows(state, epoch, position):
        jobs = [job for job in client.status()["jobs"] if job["name"] == name]
        return [(job["state"], job["epoch"], job["position"]) for job in jobs] == [(state, epoch, position)] and jobs

    cells = RemoteDataset(atlas.address, batch_size=40, layout="scipy", job=name)
    batches = iter(cells)
    list(islice(batches, 3))
    (job,) = eventually(lambda: shows("running", 0, 120))
    assert (job["user"], job["client"]) == (getpass.getuser(), "127.0.0.1")
    list(batches)
    eventually(lambda: shows("finished", 0, atlas.n))
    list(islice(cells, 2))
    eventually(lambda: shows("idle", 1, 80))
    assert name in run("status", atlas.address).stdout
