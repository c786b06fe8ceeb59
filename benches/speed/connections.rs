//! What `top` costs on a full connection table.
//!
//! 1,000 hosts have 100 UDP connections each, all to different addresses, through a policy with a class
//! for each host. Every connection sends between `top`'s two readings, so each is routed and classified.

use std::net::Ipv4Addr;

use crate::support::{Family, Packet, QOSCTL, RawSender, Site, wait_until};
use crate::{Goal, medians, row, subscriber, subscribers};

const HOSTS: usize = 1000;
const CONNECTIONS: usize = 100_000;

fn is_child_asleep(parent: u32) -> bool {
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let child = read(format!("/proc/{parent}/task/{parent}/children"));
    read(format!("/proc/{}/wchan", child.trim())).contains("nanosleep")
}

pub fn top() {
    let packet = |index: usize| {
        let remote = Ipv4Addr::from(Ipv4Addr::new(198, 18, 16, 0).to_bits() + index as u32);
        Packet::udp((subscriber(index % HOSTS), 1024 + (index / HOSTS) as u16), (remote, 9)).bytes()
    };
    let packets = Vec::from_iter((0..CONNECTIONS).map(packet));
    for (path, nat_rule) in [("masqueraded", "-j MASQUERADE"), ("routed", "-m conntrack --ctstate NEW")] {
        let site = Site::direct();
        let gateway = &site.gateway;
        gateway.run(&format!("iptables -t nat -R POSTROUTING 1 -o wan0 {nat_rule}"));
        gateway.sysctl("net/netfilter/nf_conntrack_acct", "1");
        gateway.sysctl("net/netfilter/nf_conntrack_udp_timeout", "600");
        gateway.ip("route add 100.64.0.0/16 via 10.0.0.2");
        gateway.apply(&subscribers(HOSTS, "iptables"));
        let sender = RawSender::new(&site.lan);
        let send_all = || packets.iter().for_each(|packet| sender.send_bytes(packet, Family::V4.far()));
        send_all();

        let [cpu, memory] = medians(3, || {
            let top = gateway.spawn(&format!("time --format %U,%S,%M {QOSCTL} top --interval 8s --format json"));
            wait_until("top has its first reading", || is_child_asleep(top.child.id()));
            send_all();
            let outcome = top.finish();
            let usage = Vec::from_iter(
                outcome.stderr.lines().last().unwrap().split(',').map(|word| word.parse::<f64>().unwrap()),
            );
            let rows = outcome.json()["rows"].as_array().unwrap().clone();
            let seen =
                rows.iter().filter(|row| row["class"] != "other").map(|row| row["connections"].as_u64().unwrap());
            assert_eq!(seen.sum::<u64>(), CONNECTIONS as u64, "`top` did not see every connection send");
            [(usage[0] + usage[1]) * 1000.0, usage[2] * 1024.0 / 1e6]
        });
        let work = format!("`top`, {CONNECTIONS} busy connections, {path}");
        row(&format!("{work}, CPU time"), cpu, "the limit", 1000.0, "ms", Goal::AtMost(1.0));
        row(&format!("{work}, peak memory"), memory, "the limit", 100.0, "MB", Goal::AtMost(1.0));
    }
}
