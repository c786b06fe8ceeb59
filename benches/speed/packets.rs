//! What a policy costs the packets that pass through it.

use std::time::Instant;

use crate::support::{Family, Iperf, Namespace, Packet, RawSender, Site};
use crate::{Goal, medians, row, subscriber, subscribers};

const PACKETS: usize = 200_000;

/// Nanoseconds from `send` to the wire, for packets from the policy's last ten subscribers.
fn send_time(host: &Namespace, count: usize) -> f64 {
    let packets: Vec<_> = (count - 10..count)
        .map(|index| Packet::udp((subscriber(index), 4000), (Family::V4.next_hop(), 9)).bytes())
        .collect();
    let (sender, to) = (RawSender::new(host), Family::V4.next_hop());
    let started = Instant::now();
    packets.iter().cycle().take(PACKETS).for_each(|packet| sender.send_bytes(packet, to));
    started.elapsed().as_nanos() as f64 / PACKETS as f64
}

pub fn classify() {
    for firewall in ["iptables", "nftables"] {
        let hosts = [10, 10_000].map(|count| {
            let host = Namespace::with_wan();
            // The peer has another hardware address, and drops the packets at once.
            host.ip("addr add 198.18.0.2/24 dev wan0\nneigh add 198.18.0.1 lladdr 02:00:00:00:00:01 dev wan0");
            host.apply(&subscribers(count, firewall));
            (host, count)
        });
        let [few, many] = medians(7, || hosts.each_ref().map(|(host, count)| send_time(host, *count)));
        for (host, count) in &hosts {
            let last = format!("s{}", count - 1);
            assert!(host.classes("uplink")[&last].counters.packets > PACKETS as u64 / 2, "the packets missed {last}");
            host.qosctl("clear").success();
        }
        row(
            &format!("Sending a packet, 10000 subscribers, {firewall}"),
            many,
            "10 subscribers",
            few,
            "ns",
            Goal::AtMost(1.3),
        );
    }
}

pub fn tcp() {
    // Of a 1,514-byte frame, with TCP timestamps.
    const PAYLOAD: f64 = 1448.0 / 1514.0;
    let site = Site::direct();
    let goodput =
        || Iperf::start(&site.gateway, &site.far, (Family::V4.far(), 5201), "--time 4 --omit 1").goodput() / 1e6;
    for gigabits in [1, 5] {
        let [ours, theirs] = medians(3, || {
            site.gateway.apply(&format!("{{interface: wan0, uplink: {{rate: {gigabits}gbit, qdisc: pfifo}}}}"));
            let ours = goodput();
            site.gateway.qosctl("clear").success();
            site.gateway.tc(&format!("qdisc add dev wan0 root handle 1: htb default 1\nclass add dev wan0 parent 1: classid 1:1 htb rate {gigabits}gbit"));
            let theirs = goodput();
            site.gateway.tc("qdisc delete dev wan0 root");
            [ours, theirs]
        });
        let work = format!("TCP through {gigabits} Gbit");
        row(&work, ours, "theory", f64::from(gigabits) * 1000.0 * PAYLOAD, "Mbit", Goal::AtLeast(0.99));
        row(&work, ours, "tc's default burst", theirs, "Mbit", Goal::None);
    }
}
