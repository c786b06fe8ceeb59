# A home on 200/20 Mbit cable. cake needs no classes: it is fair between hosts, then between each
# host's flows, and it reads DSCP for priority.
interface: wan0
link: docsis

uplink:
  rate: 19mbit
  scheduler: cake
  cake:
    diffserv: diffserv4
    nat: true               # looks through NAT for the LAN host
    isolation: dual-srchost
    ack-filter: true        # thins out the ACKs of a download that is ten times faster

downlink:
  rate: 185mbit
  scheduler: cake
  cake:
    diffserv: besteffort    # the provider's DSCP marks mean nothing here
    wash: true              # so they are also removed before the Wi-Fi obeys them
    nat: true
    isolation: dual-dsthost
