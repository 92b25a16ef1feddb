import json
import os
import subprocess
import sys
from itertools import islice

import pytest

import cellfeed
from tests import namespaces
from tests.network import certificates
from tests.support import Server, indices

pytestmark = pytest.mark.skipif(not namespaces.available("nft"), reason="network namespaces need root, ip and nft")
TRAINER = """
import itertools, json, sys, torch, cellfeed
address, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
connection = cellfeed.Connection(address, tls=f"{folder}/ca.pem")
cells = cellfeed.RemoteDataset(connection, batch_size=512, repeat=True, layout="dense")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 1))
seen = []
for batch in itertools.islice(cells, 200):
    model(batch["X"]).mean().backward()
    seen.append([batch["index"].tolist(), batch["X"].double().sum().item()])
    if len(seen) == 3:
        print(flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
print(json.dumps([seen, cells.stats()["wait_seconds"]]))
"""


def test_two_hosts_train_over_tls_with_tokens_through_a_partition(large, tmp_path):
    with namespaces.Network("server", "a", "b") as network:
        host = network.addresses["server"]
        certificates(tmp_path, host)
        tls = {"tls_cert": tmp_path / "server.pem", "tls_key": tmp_path / "server.key"}
        with Server(
            large.folder, listen=f"{host}:0", env={"CELLFEED_TOKENS": "a-token"}, prefix=network.on("server"), **tls
        ) as server:
            options = {
                "env": {**os.environ, "CELLFEED_TOKEN": "a-token", "GLOO_SOCKET_IFNAME": "eth0"},
                "stdout": subprocess.PIPE,
            }
            trainers = [
                network.start(name, sys.executable, "-c", TRAINER, server.address, tmp_path, rank, **options)
                for rank, name in enumerate("ab")
            ]
            trainers[0].stdout.readline()
            network.partition("server", 10)
            results = [json.loads(trainer.communicate(timeout=70)[0]) for trainer in trainers]
    assert max(waited for _, waited in results) > 5
    with Server(large.folder) as server:
        for rank, (seen, _) in enumerate(results):
            cells = cellfeed.RemoteDataset(
                server.address, batch_size=512, repeat=True, layer=None, rank=rank, world_size=2
            )
            assert seen == [[rows, large.X[rows].data.sum(dtype="f8")] for rows in indices(islice(cells, 200))]


def test_a_name_with_several_addresses_reaches_every_replica(atlas, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.2 replicas.test\n127.0.0.3 replicas.test\n")
    with Server(atlas.folder, listen="127.0.0.2:0") as one:
        port = one.address.rpartition(":")[2]
        with Server(atlas.folder, listen=f"127.0.0.3:{port}") as other:
            script = f"import cellfeed; list(cellfeed.RemoteDataset('replicas.test:{port}', batch_size=99))"
            mount = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / "hosts"]
            subprocess.run([*mount, sys.executable, "-c", script], check=True)
            assert 0 < one.counters()["sent_cells"] == 1003 - other.counters()["sent_cells"] < 1003
