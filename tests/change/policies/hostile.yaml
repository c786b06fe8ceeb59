interface: wan0
uplink:
  rate: 20mbit
  qdisc: pfifo
  default: other
  classes:
    - name: "a | b \\| c"
      rate: 2mbit
      classes:
        - {name: "`tick` ``` @everyone #1", match: [{dport: 1}]}
    - {name: "</table><img src=x onerror=alert(1)>", rate: 1mbit, match: [{dport: 2}]}
    - {name: "[link](http://example.com) **ü** \"; $(reboot)\\", rate: 1mbit, match: [{dport: 3}]}
    - {name: other, rate: 4mbit}
