"""Coordinator discovery on the local network. py-libp2p's own mDNS blocks the event loop and advertises 0.0.0.0."""

import logging
from collections.abc import Callable

import trio
import zeroconf

from p2p.address import Address

log = logging.getLogger(__name__)

SERVICE_TYPE = "_localai-cluster._tcp.local."
_ADDRESS_POLL_SECONDS = 2


class MdnsDiscovery:
    """An mDNS advertiser or browser. A record gives only a coordinator's address, and admission checks its cluster."""

    def __init__(self, get_addresses: Callable[[], list[Address]]) -> None:
        self._get_addresses = get_addresses
        self._discovered: dict[str, list[Address]] = {}

    def get_discovered_addresses(self) -> list[Address]:
        return [address for addresses in list(self._discovered.values())[:32] for address in addresses[:8]]

    async def run(self, instance_name: str | None) -> None:
        """Advertise as `instance_name`, or browse if it is None. Restart whenever the local addresses change."""
        while True:
            addresses = self._get_addresses()
            responder = await trio.to_thread.run_sync(self._start_responder, addresses, instance_name)
            try:
                while self._get_addresses() == addresses:
                    await trio.sleep(_ADDRESS_POLL_SECONDS)
            finally:
                if responder is not None:
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(responder.close)

    def _start_responder(self, addresses: list[Address], instance_name: str | None) -> zeroconf.Zeroconf | None:
        hosts = [address.host for address in addresses]
        responder = None
        try:
            responder = zeroconf.Zeroconf(interfaces=[host for host in hosts if ":" not in host] or hosts)
            if instance_name is None:
                # A multicast response reaches every node on this machine.
                question_type = zeroconf.DNSQuestionType.QM
                zeroconf.ServiceBrowser(
                    responder, SERVICE_TYPE, handlers=[self._on_service_change], question_type=question_type
                )
            else:
                name, port = f"{instance_name}.{SERVICE_TYPE}", addresses[0].port
                server = f"{instance_name}.local."
                info = zeroconf.ServiceInfo(SERVICE_TYPE, name, port, parsed_addresses=hosts, server=server)
                responder.register_service(info, cooperating_responders=True)  # the name is unique: skip probing
        except (OSError, RuntimeError, zeroconf.Error) as error:
            log.warning("mDNS does not work here (%s). Nodes need an address: the full token, or --peer.", error)
        return responder

    def _on_service_change(
        self, zeroconf: zeroconf.Zeroconf, service_type: str, name: str, state_change: zeroconf.ServiceStateChange
    ) -> None:
        info = None if state_change.name == "Removed" else zeroconf.get_service_info(service_type, name, 2000)
        if info is None or not info.port:
            self._discovered.pop(name, None)
        else:
            self._discovered[name] = [Address(host, info.port) for host in info.parsed_addresses()]
