//! Someone else's tree treats real packets after a rollback as it did before `--force`.

use std::collections::BTreeMap;

use super::foreign::SMALLEST;
use crate::support::{Namespace, set_option, sleep};

/// 1:20 is the default.
pub const HTB: &str = "qdisc add dev wan0 root handle 1: htb default 20
    class add dev wan0 parent 1: classid 1:1 htb rate 90mbit quantum 1514
    class add dev wan0 parent 1:1 classid 1:2 htb rate 60mbit quantum 1514
    class add dev wan0 parent 1:2 classid 1:10 htb rate 30mbit quantum 1514
    class add dev wan0 parent 1:2 classid 1:11 htb rate 30mbit quantum 1514
    class add dev wan0 parent 1:1 classid 1:20 htb rate 30mbit quantum 1514";

/// An address, a port and a mark.
const PROBES: [(&str, u16, i32); 8] = [
    ("10.0.0.2", 22, 0),
    ("10.0.0.3", 22, 1),
    ("10.0.0.4", 80, 2),
    ("10.0.0.5", 80, 0x102),
    ("198.18.0.2", 22, 0),
    ("198.18.0.3", 22, 1),
    ("198.18.0.4", 80, 0),
    ("198.18.0.5", 80, 3),
];

/// `wan0` sends nothing of its own accord.
fn quiet_host() -> Namespace {
    let host = Namespace::new("host");
    host.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
    host.ip("link add wan0 numtxqueues 2 arp off up type veth peer name peer0
             link set peer0 up
             address add 192.0.2.1/32 dev wan0
             route add default dev wan0");
    host
}

/// The probes that each class and qdisc of a new tree has sent, a bit for each. Every probe's size
/// has its own bit, so the count of bytes tells which they were.
fn probes_sent(host: &Namespace) -> BTreeMap<String, u64> {
    const HEADERS: u64 = 42;
    let socket = host.udp_socket(([192, 0, 2, 1], 4000));
    for (bit, (address, port, mark)) in PROBES.into_iter().enumerate() {
        set_option(&socket, libc::SOL_SOCKET, libc::SO_MARK, mark);
        socket.send_to(&vec![0; 1 << bit], (address, port)).unwrap();
    }
    sleep(0.1);
    let (mut sent, mut id) = (BTreeMap::new(), "");
    let listing = host.feed("tc -s -batch -", "class show dev wan0\nqdisc show dev wan0");
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["class" | "qdisc", _, name, ..] => id = name,
            ["Sent", bytes, _, packets, ..] => {
                sent.insert(id.into(), bytes.parse::<u64>().unwrap() - HEADERS * packets.parse::<u64>().unwrap());
            }
            _ => {}
        }
    }
    sent
}

/// tc's listing, with the filters of inner classes, and without the numbers of u32's tables.
fn listing(host: &Namespace) -> Vec<String> {
    let inner = host.tc("filter show dev wan0 parent 1:1\nfilter show dev wan0 parent 1:2");
    let lines = inner.lines().map(|line| line.split(' ').filter(|word| !word.starts_with("80")).collect());
    let mut lines: Vec<String> = lines.chain([host.tc_snapshot()]).collect();
    lines.sort();
    lines
}

/// `filters` are tc's words after `filter add dev wan0`. Returns `probes_sent` before and after.
fn round_trip(host: &Namespace, tree: &str, filters: &str) -> [BTreeMap<String, u64>; 2] {
    host.tc(&filters.lines().fold(tree.to_string(), |all, filter| format!("{all}\nfilter add dev wan0 {filter}")));
    let (listed, before) = (listing(host), probes_sent(host));
    let forced = host.qosctl_with("apply --force", SMALLEST).expect_code(0);
    assert!(!forced.stderr.contains("not bring back"), "{}", forced.stderr);
    assert_eq!(host.qosctl("rollback").expect_code(0).stderr, "");
    assert_eq!(listing(host), listed);
    [before, probes_sent(host)]
}

/// `expected` holds the probes that some of the classes or qdiscs get, the first in the lowest bit.
#[track_caller]
fn assert_sorts(tree: &str, filters: &str, expected: &[(&str, u64)]) {
    let [before, after] = round_trip(&quiet_host(), tree, filters);
    assert_eq!(Vec::from_iter(expected.iter().map(|(id, _)| (*id, before[*id]))), expected);
    assert_eq!(after, before);
}

mod everywhere {
    use super::*;

    #[test]
    #[ignore]
    fn u32_filters_with_one_prio_stay_with_their_classes_and_chains() {
        // Made in an order that is neither the tree's nor its reverse.
        let filters = "parent 1:1 protocol ip prio 10 u32 match ip dport 22 0xffff flowid 1:2
            parent 1: chain 5 protocol ip prio 10 u32 match u32 0 0 flowid 1:11
            parent 1:2 protocol ip prio 10 u32 match u32 1 1 at 16 flowid 1:11
            parent 1: protocol ip prio 10 u32 match ip dst 10.0.0.0/8 flowid 1:1
            parent 1:2 protocol ip prio 10 u32 match u32 0 0 flowid 1:10";
        assert_sorts(HTB, filters, &[("1:10", 0b1), ("1:11", 0b10), ("1:20", 0b1111_1100)]);
    }
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn thousands_of_u32_nodes_keep_their_order() {
        let node = |place, test: &str| format!("parent 1: protocol ip prio 1 handle ::{place:x} u32 match ip {test}\n");
        let idle = (2..2200).map(|place| node(place, "dport 9 0xffff flowid 1:20"));
        let ends = [node(2200, "dst 0.0.0.0/0 flowid 1:11"), node(1, "dport 22 0xffff flowid 1:10")];
        assert_sorts(HTB, &String::from_iter(idle.chain(ends)), &[("1:10", 0b0011_0011), ("1:11", 0b1100_1100)]);
    }
}

#[test]
#[ignore]
fn a_flow_filter_keeps_its_base_class() {
    let filters = "parent 1: protocol ip prio 1 u32 match u32 0 0 flowid 1:2
        parent 1:2 protocol ip prio 2 handle 7 flow hash keys dst divisor 2 baseclass 1:10 perturb 600";
    // The kernel seeds each new filter's hash at random.
    for sent in round_trip(&quiet_host(), HTB, filters) {
        assert_eq!(sent["1:10"] + sent["1:11"], 0xff);
    }
}

#[test]
#[ignore]
fn a_flow_filter_keeps_its_arithmetic() {
    let filter =
        "parent 1: protocol ip prio 1 handle 3 flow map key dst and 6 xor 2 rshift 1 addend 1 divisor 2 baseclass 1:10";
    assert_sorts(HTB, filter, &[("1:10", 0b1100_1100), ("1:11", 0b0011_0011)]);
}

#[test]
#[ignore]
fn marks_and_actions_do_the_same() {
    // An action that clears the mark changes what the next level's filters see.
    let filters = "parent 1: protocol ip prio 1 handle 2/0xff fw flowid 1:2 action skbedit mark 0x40/0xff
        parent 1: protocol ip prio 1 handle 3/0xff fw action mirred egress redirect dev peer0
        parent 1: protocol ip prio 2 u32 match mark 1 0xf match ip dst 10.0.0.0/8 flowid 1:11 action connmark action ctinfo cpmark 0xf0
        parent 1:2 protocol ip prio 1 handle 0x140 fw flowid 1:10";
    assert_sorts(HTB, filters, &[("1:10", 0b1000), ("1:11", 0b10), ("1:20", 0b0111_0101)]);
}

#[test]
#[ignore]
fn other_schedulers_sort_the_same() {
    // With these handles the kernel comes to netem before HFSC, and lists no class after it.
    let tree = "qdisc add dev wan0 root handle 1: prio
        qdisc add dev wan0 parent 1:1 handle 20: hfsc default 3
        class add dev wan0 parent 20: classid 20:1 hfsc ls rate 80mbit
        class add dev wan0 parent 20:1 classid 20:2 hfsc sc rate 40mbit
        class add dev wan0 parent 20:1 classid 20:3 hfsc ls rate 40mbit
        qdisc add dev wan0 parent 20:2 handle 10: netem delay 5ms rate 50mbit
        qdisc add dev wan0 parent 20:3 handle 23: sfq
        qdisc add dev wan0 parent 1:2 handle 3: tbf rate 50mbit burst 20k limit 30k
        qdisc add dev wan0 parent 3:1 handle 4: qfq
        class add dev wan0 parent 4: classid 4:1 qfq weight 3
        class add dev wan0 parent 4: classid 4:2 qfq weight 5
        qdisc add dev wan0 parent 4:1 handle 41: fq_codel
        qdisc add dev wan0 parent 4:2 handle 42: sfb";
    // qfq, fq_codel and sfb drop what their filters do not match.
    let filters = "parent 1: protocol ip prio 1 u32 match ip dst 10.0.0.0/8 flowid 1:1
        parent 20: protocol ip prio 1 u32 match ip dport 22 0xffff flowid 20:1
        parent 20:1 protocol ip prio 1 u32 match mark 1 1 flowid 20:2
        parent 23: protocol ip prio 1 handle 23 flow hash keys dst divisor 1024
        parent 4: protocol ip prio 1 handle 1 flow map key dst and 1
        parent 41: protocol ip prio 1 u32 match ip dport 22 0xffff flowid 41:1
        parent 42: protocol ip prio 1 handle 3 fw flowid 42:1";
    assert_sorts(tree, filters, &[("10:", 0b10), ("23:", 0b1101), ("41:", 0b1_0000), ("42:", 0b1000_0000)]);
}

#[test]
#[ignore]
fn the_queues_of_a_card_keep_their_trees() {
    let tree = "qdisc add dev wan0 root handle 1: mq
        qdisc add dev wan0 parent 1:1 handle 2: prio
        qdisc add dev wan0 parent 1:2 handle 3: prio";
    let filters = "parent 2: protocol ip prio 1 u32 match ip dport 22 0xffff flowid 2:3
        parent 3: protocol ip prio 1 u32 match ip dport 22 0xffff flowid 3:3";
    let [before, after] = round_trip(&quiet_host(), tree, filters);
    assert_eq!(before["2:3"] + before["3:3"], 0b0011_0011);
    assert_eq!(after["2:3"] + after["3:3"], 0b0011_0011);
}
