interface: wan0
uplink:
  rate: 20mbit
  qdisc: pfifo
  default: other
  classes:
    - {name: voice, rate: 2mbit, prio: 0, match: [{proto: udp, dport: 5060-5061}]}
    - {name: games, rate: 1mbit, prio: 1, match: [{proto: udp, dport: 3074}]}
    - {name: backup, rate: 2mbit, qdisc: sfq, match: [{dport: rsync}]}
    - {name: ssh, rate: 1mbit, match: [{proto: tcp, dport: ssh}]}
    - name: office
      rate: 8mbit
      classes:
        - {name: web, rate: 6mbit, match: [{proto: tcp, dport: [80, 443]}]}
    - {name: other, rate: 4mbit}
