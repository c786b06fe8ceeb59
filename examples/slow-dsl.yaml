# Ping, DNS and ssh keystrokes within 30 ms on a 1,600 kbit uplink that is full both ways.
#
# One full packet takes 7.6 ms on this line, so what must be quick gets a class that never holds
# one, with a guarantee well above what it uses. The rest shares one fair queue, in which the
# acknowledgements of downloads overtake uploads by themselves.
interface: wan0
uplink:
  rate: 1600kbit
  classes:
    - name: interactive
      rate: 50%
      prio: 0
      match:
        - {proto: icmp, length: 0-256}
        - {dport: domain, length: 0-256}
        # Keystrokes, but not scp.
        - {proto: tcp, port: ssh, length: 0-256}
    - name: rest
downlink:
  # Well below the line's 17: acknowledgements leave in clumps, so downloads arrive in bursts.
  rate: 15mbit
  classes:
    - name: interactive
      rate: 25%
      prio: 0
      match: [{proto: icmp}, {sport: domain}, {proto: tcp, sport: ssh, length: 0-256}]
    - name: rest
