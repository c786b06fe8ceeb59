# A mobile line. While `qosctl run` runs, each rate stays just under what the cell gives.
interface: wan0
# Put nearby hosts that answer pings in place of these.
probes: [198.18.2.11, 198.18.2.12, 198.18.2.13, 198.18.2.14, 198.18.2.15, 198.18.2.16]
uplink:
  rate: 19mbit
  adapt: {min: 500kbit}
  classes:
    # A guarantee written as a rate is kept however low the link goes, while it fits.
    - {name: calls, rate: 300kbit, prio: 0, match: [{proto: udp, dport: 5060}]}
    - {name: other}
downlink:
  rate: 19mbit
  adapt: {min: 2mbit}
