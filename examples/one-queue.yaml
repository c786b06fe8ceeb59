# The least that cures bufferbloat on a 10/50 Mbit line: both directions held 5% below the line's
# rate, so that the queue forms here, and a queue that keeps flows apart and short.
interface: wan0
uplink: {rate: 9500kbit, qdisc: fq_codel}
downlink: {rate: 47500kbit, qdisc: fq_codel}
