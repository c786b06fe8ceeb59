# One level of classes that borrow from each other. The rates are shares, so they follow the link's.
interface: wan0
uplink:
  rate: 30mbit
  classes:
    - {name: streams, rate: 90%, match: [{proto: udp, dport: 5204-5206}]}
    - {name: rest, rate: 10%}
