# An office's telephones on a 10/50 Mbit VDSL line. HFSC sets a class's delay apart from its rate,
# so the calls get a tenth of the link and still go first.
interface: wan0
link: bridged-ptm

uplink:
  rate: 9800kbit
  scheduler: hfsc
  classes:
    - name: calls
      rate: 1mbit           # ten G.711 calls
      ceil: 2mbit
      latency: 3ms          # a full packet leaves within this, while the class keeps to its rate
      qdisc: {kind: pfifo, limit: 20}    # a late voice packet is of no use
      match: [{proto: udp, src: 192.168.20.0/24, sport: 10000-20000}]
    - name: signalling
      rate: 300kbit
      match: [{dport: 5060-5061}]
    - name: other
      qdisc: {kind: cake, nat: true, isolation: dual-srchost, diffserv: besteffort}

downlink:
  rate: 47mbit
  mirror: true
