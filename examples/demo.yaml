# The policy of scripts/demo: a 10 Mbit uplink whose modem queues 300 ms of traffic.
interface: wan0
uplink:
  rate: 9500kbit    # below the modem's rate, so that the queue forms here, where it is managed
  default: bulk
  classes:
    - name: interactive
      rate: 10%
      prio: 0
      match: [{proto: icmp}, {proto: tcp, dport: ssh}, {dport: domain}]
    - name: web
      rate: 60%
      match: [{dport: [http, https]}]
    - name: bulk
      rate: 30%
