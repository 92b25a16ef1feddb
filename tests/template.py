"""A process that has imported the slow libraries, and forks a copy of itself for each request. See tests/forks.py.

It starts no thread and opens no data, so a copy is as a new interpreter would be after the same imports.
"""

import gc
import json
import os
import runpy
import socket
import sys

_MOST_REQUEST_BYTES = 1 << 20


def import_numba():
    """numba imports half of itself at the first compilation, or the first load from the cache."""
    import numba

    numba.njit(lambda x: x + 1)(1)


def import_commands():
    import_numba()
    import grpc._channel  # noqa: F401
    import rich.progress  # noqa: F401
    import scipy.sparse  # noqa: F401

    from cellfeed._cli import main  # noqa: F401


def import_server():
    import_commands()
    import hdf5plugin  # noqa: F401
    import pandas  # noqa: F401
    import zarr  # noqa: F401

    from cellfeed_server.cli import serve  # noqa: F401
    from cellfeed_server.service.server import run  # noqa: F401


def import_client():
    import_commands()
    import torch.distributed.run  # noqa: F401

    from cellfeed import RemoteDataset, connect  # noqa: F401


def fork_on_request(requests):
    """Returns only in a copy, with the request. A copy's parent exits at once, so that the asker adopts it."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, _MOST_REQUEST_BYTES, 4)
        if not message:
            os._exit(0)
        if (parent := os.fork()) == 0:
            if (pid := os.fork()) != 0:
                requests.send(str(pid).encode())
                os._exit(0)
            requests.close()
            return json.loads(message), descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(parent, 0)
        requests.send(b"adopted")


def become(request, descriptors):
    """Takes the asker's streams, folder and environment, once the asker says that it is the parent."""
    *streams, adopted = descriptors
    os.read(adopted, 1)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in os.environ
    sys.modules["numba"].config.reload_config()


def run(arguments):
    """Does what `python` does with these arguments."""
    if arguments[0] == "-P":
        del arguments[0]
    else:
        sys.path.insert(0, os.getcwd())
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", program, *rest]:
            sys.argv = ["-c", *rest]
            exec(program, vars(sys.modules["__main__"]))
        case _:
            raise ValueError(f"a copy runs only -m or -c, not {arguments}")


if __name__ == "__main__":
    gc.disable()
    globals()[sys.argv[2]]()
    gc.freeze()
    gc.enable()
    request, descriptors = fork_on_request(socket.socket(fileno=int(sys.argv[1])))
    become(request, descriptors)
    run(request["arguments"])
