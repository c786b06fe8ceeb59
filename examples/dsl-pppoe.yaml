# A home on ADSL, behind a bridged modem that syncs at 1,024 kbit up and 16 Mbit down.
# wan0 is the PPP device. On VDSL2, write `link: pppoe-ptm`.
interface: wan0
link: pppoe-llcsnap         # ATM cells: a 40-byte ACK takes 106 bytes of the line
mtu: 1492

uplink:
  rate: 1000kbit            # `link` counts the line's overhead, so this can be close to the sync rate
  classes:
    - name: calls
      rate: 30%
      ceil: 50%             # first in line, so it must not be able to take everything
      prio: 0
      match: [{proto: udp, dport: [3478-3481, 5060-5061]}]
    - name: lookups
      rate: 10%
      ceil: 50%
      prio: 1
      match: [{dport: [53, 853]}, {proto: udp, dport: 123}, {proto: icmp}]
    - name: other
      rate: 50%
    - name: backups         # gets what the others leave
      rate: 10%
      prio: 7
      match: [{src: 192.168.1.20}]

downlink:
  rate: 15mbit              # further below the sync rate: these packets have crossed the line already
  mirror: true              # the replies to each class's connections, in the same proportions
