"""Hosts in network namespaces of our own, on one bridge. Nothing in them can reach anything else."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack


def available(*programs):
    return (
        all(map(shutil.which, ("ip", *programs)))
        and not subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode
    )


class Network(ExitStack):
    """`delay` is in milliseconds each way, on the first host's link."""

    def __init__(self, *hosts, delay=None):
        super().__init__()
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}
        try:
            for host in ("hub", *hosts):
                subprocess.run(["ip", "netns", "add", self._name(host)], check=True)
                self.callback(subprocess.run, ["ip", "netns", "delete", self._name(host)])
                self._ip(host, "link set lo up")
            self._ip("hub", "link add lan up type bridge")
            for number, (host, address) in enumerate(self.addresses.items()):
                self._ip(
                    "hub", f"link add port{number} up master lan type veth peer name eth0 netns {self._name(host)}"
                )
                self._ip(host, f"address add {address}/24 dev eth0", "link set eth0 up")
            if delay is not None:
                self._delay(delay)
        except BaseException:
            self.close()
            raise

    def _name(self, host):
        return f"cellfeed-{os.getpid()}-{host}"

    def _ip(self, host, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self._name(host), *command.split()], check=True)

    def on(self, host):
        """The words that run a command on a host."""
        return ["ip", "netns", "exec", self._name(host)]

    def start(self, host, *command, **options):
        process = self.enter_context(subprocess.Popen([*self.on(host), *map(str, command)], **options))
        self.callback(process.kill)
        return process

    def _delay(self, milliseconds):
        """Through user space, which works on kernels without netem."""
        self._ip("hub", "link add slow up type bridge", "tuntap add near mode tap", "tuntap add far mode tap")
        self._ip("hub", "link set port0 master slow", "link set near up master slow", "link set far up master lan")
        socket = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "switch")
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.start("hub", "vde_switch", "--hub", "--tap", "near", "--sock", socket, **quiet)
        time.sleep(0.5)
        self.start("hub", "wirefilter", "-v", f"{socket}:tap://far", "-d", milliseconds, **quiet)
        time.sleep(1.5)

    def partition(self, host, seconds):
        """Silently drops every packet to and from a host for a while."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; }}; " for hook in ("input", "output")
        )
        subprocess.run([*self.on(host), "nft", f"table inet cut {{ {chains} }}"], check=True)
        time.sleep(seconds)
        subprocess.run([*self.on(host), "nft", "delete table inet cut"], check=True)
