interface: wan0
uplink:
  rate: 20mbit
  qdisc: pfifo
  default: other
  classes:
    - {name: voice, rate: 1mbit, prio: 0, match: [{proto: udp, dport: 5060}]}
    - {name: mail, rate: 1mbit, match: [{proto: tcp, dport: smtp}]}
    - {name: backup, rate: 2mbit, match: [{dport: rsync}]}
    - name: office
      rate: 8mbit
      classes:
        - {name: ssh, rate: 1mbit, match: [{proto: tcp, dport: ssh}]}
        - {name: web, rate: 6mbit, match: [{proto: tcp, dport: [80, 443]}]}
    - {name: other, rate: 4mbit}
