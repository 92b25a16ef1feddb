"""A two-node Ray cluster, a two-worker Ray Train job, and a replica that is killed under it."""

import json
import runpy
import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import ray
import ray.train.torch
import torch
from ray.cluster_utils import Cluster

import cellfeed
from cellfeed.integrations.ray import serve

data, folder, example, example_data = sys.argv[1:]


def train(config):
    rank, seen = ray.train.get_context().get_world_rank(), []
    cells = cellfeed.RemoteDataset(config["address"], batch_size=512, repeat=True, layout="dense")
    model = ray.train.torch.prepare_model(torch.nn.Linear(2000, 1))
    for batch in islice(cells, 200):
        model(batch["X"]).mean().backward()
        seen.append([batch["index"].tolist(), batch["X"].double().sum().item()])
        if len(seen) == 3 and rank == 0:
            ray.kill(config["victim"], no_restart=False)
            time.sleep(3)
    Path(config["folder"], f"{rank}.json").write_text(json.dumps([seen, cells.stats()["reconnects"]]))


cluster = Cluster(
    initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
)
try:
    cluster.add_node(num_cpus=2, object_store_memory=10**8)
    ray.init(cluster.address)
    with serve(data, memory="256MiB") as replicas:
        config = {"address": replicas.address, "victim": replicas.actors[1], "folder": folder}
        scaling, where = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
        ray.train.torch.TorchTrainer(train, train_loop_config=config, scaling_config=scaling, run_config=where).fit()
        for address in replicas.address.address:
            assert cellfeed.connect(replace(replicas.address, address=address)).datasets()
        assert replicas.address.token and replicas.address.tls["ca"].startswith("-----BEGIN CERTIFICATE")
        assert (
            len(
                {
                    actor["Address"]["NodeID"]
                    for actor in ray._private.state.actors().values()
                    if "_Replica" in actor["ActorClassName"]
                }
            )
            == 2
        )
    sys.argv = [example, example_data, folder]
    runpy.run_path(example, run_name="__main__")
finally:
    ray.shutdown()
    cluster.shutdown()
