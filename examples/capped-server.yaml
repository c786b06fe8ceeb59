# A server on a gigabit port whose hosting plan bills for anything above 200 Mbit.
interface: wan0

uplink:
  rate: 195mbit
  classes:
    - name: private         # the provider's own network is free, so it stands outside the cap
      separate: true
      rate: 750mbit
      match: [{dst: [10.0.0.0/8, "fd00::/8"]}]
    - name: ssh
      rate: 5mbit
      prio: 0
      match: [{proto: tcp, sport: ssh}]
    - name: web
      rate: 150mbit
      qdisc: {kind: fq_codel, hash_keys: [dst]}    # each client gets a share, however many connections it opens
      match: [{proto: [tcp, udp], sport: [http, https]}]
    - name: mirrors
      rate: 10mbit
      ceil: 100mbit
      prio: 7
      match: [{proto: tcp, port: 873}]
    - name: other
