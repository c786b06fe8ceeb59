//! Each kind of leaf queue, beside a tc command line that was written from tc's manual.

use super::assert_same_lines;
use crate::support::*;
use std::collections::BTreeMap;

/// A full frame takes 20 ms, so delay targets are tuned to 30 ms.
const RATE: f64 = 605_600.0;

struct Leaf {
    name: &'static str,
    /// What tc needs to be told for the queue that the kind alone gives.
    plain_tc: &'static str,
    parameters: &'static str,
    full_tc: &'static str,
    changes_in_place: bool,
}

const fn leaf(name: &'static str, plain_tc: &'static str, parameters: &'static str, full_tc: &'static str) -> Leaf {
    Leaf { name, plain_tc, parameters, full_tc, changes_in_place: true }
}

impl Leaf {
    const fn replaced(self) -> Self {
        Self { changes_in_place: false, ..self }
    }

    fn kind(&self) -> &str {
        self.plain_tc.split(' ').next().unwrap()
    }
}

const FQ_CODEL: &str = "fq_codel limit 256 quantum 300 target 30ms interval 125ms";
const RED: &str = "red limit 69632 avpkt 1000 bandwidth 605600bit";
const TBF: &str = "tbf rate 605600bit burst 3028 latency 36ms";

const LEAVES: &[Leaf] = &[
    leaf("pfifo", "pfifo limit 10", "limit: 23", "pfifo limit 23"),
    leaf("bfifo", "bfifo limit 68k", "limit: 70000", "bfifo limit 70000"),
    leaf("pfifo_fast", "pfifo_fast", "", "pfifo_fast"),
    leaf(
        "sfq",
        "sfq depth 10",
        "limit: 300, quantum: 2000, perturb: 7, divisor: 512, flows: 200, depth: 40, headdrop: true, \
         redflowlimit: 90000, min: 9000, max: 30000, avpkt: 900, burst: 20, probability: 0.1, ecn: true, \
         harddrop: true",
        "sfq limit 300 quantum 2000 perturb 7 divisor 512 flows 200 depth 40 headdrop redflowlimit 90000 \
         min 9000 max 30000 avpkt 900 burst 20 probability 0.1 ecn harddrop",
    )
    .replaced(),
    leaf(
        "codel",
        "codel target 30ms interval 125ms",
        "limit: 77, target: 21ms, interval: 210ms, ecn: true, ce_threshold: 3ms",
        "codel limit 77 target 21ms interval 210ms ecn ce_threshold 3ms",
    ),
    leaf(
        "fq_codel",
        FQ_CODEL,
        "limit: 99, target: 22ms, interval: 220ms, quantum: 700, memory_limit: 2mb, ecn: false, drop_batch: 9, \
         ce_threshold: 4ms, ce_threshold_selector: 0x1/0x3",
        "fq_codel limit 99 target 22ms interval 220ms quantum 700 memory_limit 2097152 noecn drop_batch 9 \
         ce_threshold 4ms ce_threshold_selector 0x1/0x3",
    ),
    leaf("fq_codel_flows", FQ_CODEL, "flows: 64", "fq_codel limit 256 quantum 300 target 30ms interval 125ms flows 64")
        .replaced(),
    leaf(
        "red",
        RED,
        "limit: 100000, min: 8000, max: 25000, avpkt: 800, burst: 17, probability: 0.3, bandwidth: 2mbit, \
         ecn: true, harddrop: true, nodrop: true",
        "red limit 100000 min 8000 max 25000 avpkt 800 burst 17 probability 0.3 bandwidth 2mbit ecn harddrop nodrop",
    ),
    // The kernel moves an adaptive red's probability, unless it is at this floor with a short queue.
    leaf(
        "red_adaptive",
        RED,
        "adaptive: true, probability: 0.005, limit: 4000000",
        "red limit 4000000 avpkt 1000 bandwidth 605600bit probability 0.005 adaptive",
    ),
    leaf(
        "choke",
        "choke limit 48 bandwidth 605600bit",
        "limit: 200, min: 20, max: 70, avpkt: 700, burst: 40, probability: 0.05, bandwidth: 3mbit, ecn: true",
        "choke limit 200 min 20 max 70 avpkt 700 burst 40 probability 0.05 bandwidth 3mbit ecn",
    ),
    leaf(
        "tbf",
        TBF,
        "rate: 1mbit, burst: 5000, limit: 20000, peakrate: 2mbit, mtu: 2000, overhead: 0, mpu: 96",
        "tbf rate 1mbit burst 5000 limit 20000 peakrate 2mbit mtu 2000 mpu 96",
    ),
    leaf(
        "tbf_atm",
        TBF,
        "rate: 1mbit, burst: 4780, latency: 80ms, overhead: 20, linklayer: atm",
        "tbf rate 1mbit burst 4780 latency 80ms overhead 20 linklayer atm",
    ),
    leaf(
        "cake",
        "cake",
        "bandwidth: 3mbit, diffserv: diffserv8, isolation: dual-dsthost, nat: true, wash: true, ingress: true, \
         ack-filter: aggressive, split-gso: false, rtt: 300ms, memlimit: 1mb, fwmark: 0xf0, framing: ptm, \
         overhead: -4, mpu: 70",
        "cake bandwidth 3mbit diffserv8 dual-dsthost nat wash ingress ack-filter-aggressive no-split-gso \
         rtt 300ms memlimit 1mb fwmark 0xf0 ptm overhead -4 mpu 70",
    ),
    leaf("cake_autorate", "cake", "autorate-ingress: true, rtt: oceanic", "cake autorate-ingress oceanic"),
    leaf(
        "fq",
        "fq flow_limit 10",
        "limit: 500, flow_limit: 30, quantum: 2500, initial_quantum: 9000, maxrate: 5mbit, buckets: 256, \
         pacing: false, refill_delay: 21ms, low_rate_threshold: 300kbit, orphan_mask: 255, timer_slack: 30us, \
         ce_threshold: 6ms, horizon: 2s, horizon_cap: true",
        "fq limit 500 flow_limit 30 quantum 2500 initial_quantum 9000 maxrate 5mbit buckets 256 nopacing \
         refill_delay 21ms low_rate_threshold 300kbit orphan_mask 255 timer_slack 30us ce_threshold 6ms \
         horizon 2s horizon_cap",
    ),
    leaf(
        "pie",
        "pie target 30ms",
        "limit: 88, target: 60ms, tupdate: 30ms, alpha: 3, beta: 17, ecn: true, bytemode: true, \
         dq_rate_estimator: true",
        "pie limit 88 target 60ms tupdate 30ms alpha 3 beta 17 ecn bytemode dq_rate_estimator",
    ),
    leaf(
        "fq_pie",
        "fq_pie target 30ms",
        "limit: 111, target: 70ms, tupdate: 22ms, alpha: 4, beta: 18, quantum: 900, memory_limit: 3mb, \
         ecn_prob: 25, ecn: true, bytemode: true, dq_rate_estimator: true",
        "fq_pie limit 111 target 70ms tupdate 22ms alpha 4 beta 18 quantum 900 memory_limit 3145728 ecn_prob 25 \
         ecn bytemode dq_rate_estimator",
    ),
    leaf("fq_pie_flows", "fq_pie target 30ms", "flows: 32", "fq_pie target 30ms flows 32").replaced(),
];

fn port(index: usize) -> u16 {
    1000 + index as u16
}

fn policy(parameters: impl Fn(&Leaf) -> &str) -> [String; 1] {
    let class = |(index, leaf): (usize, &Leaf)| {
        format!(
            "    - {{name: {}, rate: {RATE}bit, ceil: {RATE}bit, match: [{{proto: udp, dport: {}}}], \
             qdisc: {{kind: {}, {}}}}}\n",
            leaf.name,
            port(index),
            leaf.kind(),
            parameters(leaf)
        )
    };
    let classes: String = LEAVES.iter().enumerate().map(class).collect();
    [format!("firewall: nftables\nuplink:\n  rate: 20mbit\n  classes:\n{classes}    - {{name: other, qdisc: pfifo}}")]
}

/// The leaf qdiscs as `tc` lists them, and the packets that each has sent by its parent.
fn listing(host: &Namespace) -> (String, BTreeMap<String, u64>) {
    let text = host.run("tc -s -d qdisc show dev wan0");
    let (mut lines, mut sent, mut parent) = (String::new(), BTreeMap::new(), None);
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["qdisc", _, handle, "parent", class, ..] if handle != "2:" => {
                lines += &format!("{line}\n");
                parent = Some(class.to_owned());
            }
            ["Sent", _, _, packets, ..] => sent.extend(parent.take().map(|class| (class, packets.parse().unwrap()))),
            _ => {}
        }
    }
    (lines, sent)
}

/// The listing of a twin on which `tc` made the same classes' leaves.
fn by_tc(classes: &BTreeMap<String, ClassStatus>, arguments: impl Fn(&Leaf) -> &str) -> String {
    let root = classes["other"].classid.split(':').next().unwrap();
    let mut script = format!("qdisc add dev wan0 root handle {root}: htb\n");
    for leaf in LEAVES {
        let id = &classes[leaf.name].classid;
        script += &format!("class add dev wan0 parent {root}: classid {id} htb rate 1mbit\n");
        let handle = id.split(':').nth(1).unwrap();
        script += &format!("qdisc add dev wan0 parent {id} handle {handle}: {}\n", arguments(leaf));
    }
    let twin = Namespace::with_wan();
    twin.tc(&script);
    // tc's own bucket loses a byte on its way through clock ticks.
    listing(&twin).0.replace("burst 3027b", "burst 3028b")
}

fn assert_traffic_passes_at_the_rate(bundle: &Bundle, scene: &str) {
    // With autorate, cake chooses a rate of its own from the gaps between packets.
    let leaves = || LEAVES.iter().enumerate().filter(|(_, leaf)| leaf.name != "cake_autorate");
    let load = |(index, _)| bundle.upload(0, FAMILIES[index % 2], port(index), 1000, 1.25 * RATE);
    let rates = packet_rates(&leaves().map(load).collect::<Vec<_>>(), 0.3, 0.7);
    let figure = |((_, leaf), rate): ((usize, &Leaf), f64)| {
        (format!("{}, {scene}, bit/s", leaf.name), rate * 1014.0 * 8.0, RATE)
    };
    assert_all_within(leaves().zip(rates).map(figure), 3.0);
}

mod both_labs {
    use super::*;

    #[test]
    #[ignore]
    fn every_kind_reads_back_carries_traffic_changes_and_rolls_back() {
        let bundle = Bundle::new(1, 0);
        let host = &bundle.gateway;
        let (plain, full) = (policy(|_| ""), policy(|leaf| leaf.parameters));

        bundle.qosctl_with("apply", &plain).expect_code(0);
        let classes = host.classes("uplink");
        assert_traffic_passes_at_the_rate(&bundle, "kind alone");
        let (first, sent_before) = listing(host);

        bundle.qosctl_with("apply", &full).expect_code(0);
        let (second, sent) = listing(host);
        let batched = Namespace::with_wan();
        batched.tc(&bundle.qosctl_with("compile --format tc", &full).success());
        assert_same_lines("the kind alone", &first, &by_tc(&classes, |leaf| leaf.plain_tc));
        assert_same_lines("every parameter", &second, &by_tc(&classes, |leaf| leaf.full_tc));
        assert_same_lines("against `compile --format tc`", &second, &listing(&batched).0);
        for leaf in LEAVES {
            let class = &classes[leaf.name].classid;
            assert_eq!(sent[class] >= sent_before[class], leaf.changes_in_place, "{} kept its counters", leaf.name);
        }
        assert_traffic_passes_at_the_rate(&bundle, "every parameter");
        bundle.qosctl_with("diff", &full).expect_code(0);

        host.qosctl("rollback").expect_code(0);
        assert_same_lines("after the rollback", &listing(host).0, &first);
    }
}

/// One host opens three flows and the other one; by flows, the second would get a quarter.
/// With so many buckets, the two hosts hardly ever share one.
#[test]
#[ignore]
fn hash_keys_share_a_class_between_the_hosts_behind_nat() {
    let site = Site::direct();
    site.gateway.apply(
        "interface: wan0
firewall: nftables
uplink:
  rate: 3mbit
  classes:
    - {name: sfq, rate: 1mbit, ceil: 1mbit, qdisc: {kind: sfq, hash_keys: [src, dst], divisor: 65536}, match: [{dport: 100-199}]}
    - {name: fq_codel, rate: 1mbit, ceil: 1mbit, qdisc: {kind: fq_codel, hash_keys: [src, dst], flows: 65536}}",
    );
    for family in FAMILIES {
        let load = |(source, port)| Load {
            from: &site.lan,
            to: &site.far,
            packet: Packet::udp((source, port), (family.far(), port)).ip_length(486),
            offered: 600.0 * KBIT,
        };
        let flows = [100, 200].map(|port| {
            [(family.guest(), port), (family.lan(), port + 1), (family.lan(), port + 2), (family.lan(), port + 3)]
        });
        let rates = packet_rates(&flows.concat().into_iter().map(load).collect::<Vec<_>>(), 0.2, 0.6);
        let figure =
            |(kind, at): (&str, usize)| (format!("{kind}, {family:?}, lone host, packets/s"), rates[at], 125.0);
        assert_all_within([("sfq", 0), ("fq_codel", 4)].map(figure), 5.0);
    }
}
