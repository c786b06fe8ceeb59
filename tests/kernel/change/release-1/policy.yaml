interface: wan0
uplink:
  rate: 100mbit
  classes:
    - {name: lookups, rate: 1mbit, match: [{port: domain}, {proto: gre}]}
    - {name: voice, rate: 1mbit, match: [{proto: udp, dport: 5060}]}
    - {name: guests, rate: 10mbit, match: [{src: [10.0.0.3, "fd00:a::3"], dport: [80, 443]}]}
    - {name: other}
downlink: {rate: 200mbit, mirror: true}
