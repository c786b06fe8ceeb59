# Two levels of classes: c4, c5 and c6 borrow within c3, and c2 and c3 within the link.
interface: wan0
uplink:
  rate: 30mbit
  burst: 5ms
  qdisc: {kind: pfifo, limit: 100}
  default: c2
  classes:
    - {name: c2, rate: 2mbit}
    - name: c3
      rate: 28mbit
      ceil: 28mbit
      classes:
        - {name: c4, rate: 10mbit, match: [{proto: udp, dport: 5204}]}
        - {name: c5, rate: 5mbit, match: [{proto: udp, dport: 5205}]}
        - {name: c6, rate: 13mbit, match: [{proto: udp, dport: 5206}]}
