"""Relays that stand by for each other, and the faults that make one take over."""

import contextlib
import copy
import os
import signal
import uuid
from pathlib import Path

from e2e import operating
from harness import java
from harness.relay import PASSWORD
from harness.wait import until
from harness.zookeeper import Link

FAULTS = ("kill", "freeze", "partition")


class Cluster(contextlib.AbstractContextManager):
    """Each has its own chroot, so tests can share a ZooKeeper."""

    def __init__(self, lab, zookeeper, source, subscriptions, *, settings=None, **source_settings):
        self.lab, self.zookeeper, self.chroot = lab, zookeeper, f"/c{uuid.uuid4().hex[:8]}"
        self.config = {"source": {"main": {"url": source.login.url, **source_settings}}, "subscription": subscriptions}
        self.settings = settings or {}
        self.links = {}

    def __exit__(self, *_):
        for link in self.links.values():
            link.close()

    def add(self, *, wait=True):
        link = Link(self.zookeeper.port)
        cluster = {"zookeeper": link.address + self.chroot, **self.settings}
        relay = self.lab.idle_relay({**copy.deepcopy(self.config), "cluster": cluster})
        self.links[relay] = link
        relay.start(wait=False)
        if wait:
            self.wait_until_able(relay)
        return relay

    def wait_until_able(self, relay):
        """Waits until it leads each subscription or stands by for it."""

        def is_able():
            relay.check()
            if operating.attempt(relay, "status").returncode:
                return False
            cluster = operating.status(relay)["cluster"]
            own = [it for it in cluster["relays"] if it["address"] == cluster["relay"]]
            return own and {*own[0]["leads"], *own[0]["stands_by_for"]} == relay.config["subscription"].keys()

        until(is_able, f"{relay} to be able to lead")

    def wait_until_leading(self, relay):
        until(lambda: led_by(relay) == relay.config["subscription"].keys(), f"{relay} to lead everything")

    def cause(self, fault, relay):
        {"kill": relay.kill, "freeze": lambda: _signal(relay, signal.SIGSTOP), "partition": self.links[relay].cut}[
            fault
        ]()

    def mend(self, fault, relay):
        logged = len(relay.log_text())
        if fault == "kill":
            relay.start(wait=False)
        _signal(relay, signal.SIGCONT)
        self.links[relay].mend()
        relay.wait_for_log("joined the cluster", logged)
        self.wait_until_able(relay)

    def spawn_canal_client(self, destination):
        """Canal's cluster client. Returns the file that it prints to."""
        main = Path(__file__).with_name("java") / "CanalConsumer.java"
        arguments = [self.zookeeper.address + self.chroot, "zookeeper", destination, PASSWORD, ""]
        self.lab.spawn(java.command(java.canal_client(), main, *arguments), "canal")
        return self.lab.directory / "canal.log"


def led_by(relay):
    return {it["name"] for it in operating.status(relay)["subscriptions"] if not it.get("is_standby")}


def _signal(relay, number):
    os.kill(relay.process.pid, number)
