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
    exec(sys.argv[2], {})
    gc.freeze()
    gc.enable()
    request, descriptors = fork_on_request(socket.socket(fileno=int(sys.argv[1])))
    become(request, descriptors)
    run(request["arguments"])
