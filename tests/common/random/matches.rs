//! Random `match` entries and `per_host` networks.
//!
//! Values come from small pools, so that entries overlap and test packets can hit them.

use super::Generator;

/// The last three cannot classify a download.
pub const MATCH_KEYS: [&str; 17] = [
    "proto",
    "src",
    "dst",
    "host",
    "sport",
    "dport",
    "port",
    "family",
    "conn_bytes",
    "dscp",
    "length",
    "tcp",
    "local",
    "vlan",
    "from",
    "user",
    "mac",
];
/// IPv4, then IPv6, around the addresses of the lab's sites.
pub const ADDRESSES: [[&str; 7]; 2] = [
    ["10.0.0.2", "10.0.0.3", "10.0.0.0/24", "10.0.0.3-10.0.0.20", "198.18.2.2", "198.18.2.8/29", "198.18.0.0/15"],
    ["fd00:a::2", "fd00:a::3", "fd00:a::/64", "fd00:a::3-fd00:a::14", "fd00:d::2", "fd00:d::8/125", "fd00::/16"],
];
const TAILS: [&str; 3] = ["::2/::ffff:ffff:ffff:ffff", "::3/::ffff:ffff:ffff:ffff", "::3/::f"];
pub const PORTS: [&str; 9] = ["ssh", "53", "80", "443", "873", "3478", "5060-5061", "4000-4100", "1024-65535"];
pub const DSCPS: [&str; 5] = ["ef", "cs1", "af41", "0", "63"];
const PROTOCOLS: [&str; 7] = ["tcp", "udp", "sctp", "icmp", "gre", "esp", "253"];

impl Generator {
    pub(super) fn matches(&mut self, is_downlink: bool) -> Vec<String> {
        if self.variety.match_keys.is_empty() {
            return Vec::new();
        }
        if self.variety.many_hosts && self.one_in(16) {
            return vec![self.address_run()];
        }
        (0..self.pick(&[1, 1, 2, 3])).map(|_| self.match_entry(is_downlink)).collect()
    }

    pub(super) fn match_entry(&mut self, is_downlink: bool) -> String {
        let mut fields = if self.one_in(12) { Vec::new() } else { self.match_keys(is_downlink) };
        if fields.is_empty() || self.one_in(5) {
            let exceptions = (0..self.pick(&[1, 1, 2])).map(|_| self.match_entry(is_downlink));
            fields.push(format!("not: [{}]", Vec::from_iter(exceptions).join(", ")));
        }
        format!("{{{}}}", fields.join(", "))
    }

    fn match_keys(&mut self, is_downlink: bool) -> Vec<String> {
        let possible = if is_downlink { &MATCH_KEYS[..14] } else { &MATCH_KEYS[..] };
        let allowed = self.variety.match_keys.iter().copied().filter(|key| possible.contains(key));
        let count = self.pick(&[1, 1, 2, 2, 3]);
        let mut keys = self.rng.choose_multiple(allowed, count);
        // These pairs mostly rule each other out.
        for (wide, narrow) in [("port", "sport"), ("host", "src")] {
            if keys.contains(&wide) {
                keys.retain(|key| *key != narrow);
            }
        }
        let protocols = match () {
            _ if keys.contains(&"tcp") => &PROTOCOLS[..1],
            _ if keys.iter().any(|key| key.ends_with("port")) => &PROTOCOLS[..3],
            _ => &PROTOCOLS[..],
        };
        let family = usize::from(self.one_in(3));
        let fields = keys.into_iter().map(|key| {
            let value = match key {
                "proto" => self.one_or_two(protocols),
                "src" | "dst" | "host" if self.one_in(10) => self.addresses(family == 1, 9..14),
                "src" | "dst" | "host" if family == 1 && self.one_in(4) => self.one_or_two(&TAILS),
                "src" | "dst" | "host" => self.one_or_two(&ADDRESSES[family]),
                "sport" | "dport" | "port" if self.one_in(12) => self.many_ports(),
                "sport" | "dport" | "port" => self.one_or_two(&PORTS),
                "family" => ["ipv4", "ipv6"][family].into(),
                "conn_bytes" => self.pick(&["2000", "64k", "10mb"]).into(),
                "from" => self.one_or_two(&["lan0", "lan1", "lan*", "l*", "lan1*"]),
                "mac" => self.one_or_two(&["02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:01:00:01"]),
                "local" => self.pick(&["true", "false"]).into(),
                "vlan" => self.one_or_two(&["7", "200", "5-9", "200.7", "7.200"]),
                "user" => self.one_or_two(&["root", "1000", "65534"]),
                "dscp" => self.one_or_two(&DSCPS),
                "length" => self.one_or_two(&["64", "0-128", "1000-1500"]),
                _ => self.one_or_two(&["syn", "ack", "ack", "syn-ack", "fin", "rst"]),
            };
            format!("{key}: {value}")
        });
        fields.collect()
    }

    fn one_or_two(&mut self, pool: &[&str]) -> String {
        let [first, second] = [(); 2].map(|()| self.pick(pool));
        if self.one_in(4) { format!("[\"{first}\", \"{second}\"]") } else { format!("\"{first}\"") }
    }

    /// More than one multiport rule holds.
    fn many_ports(&mut self) -> String {
        format!("{:?}", (0..self.rng.u16(16..24)).map(|index| 4000 + 3 * index).collect::<Vec<_>>())
    }

    /// On either side of the length at which a run becomes a set.
    fn address_run(&mut self) -> String {
        let (key, is_ipv6) = (self.pick(&["src", "dst"]), self.one_in(3));
        format!("{{{key}: {}}}", self.addresses(is_ipv6, 26..40))
    }

    /// With gaps, since neighbours would join into a range.
    fn addresses(&mut self, is_ipv6: bool, count: std::ops::Range<u8>) -> String {
        let address = |host: u8| if is_ipv6 { format!("fd00:a::{host:x}") } else { format!("10.0.0.{host}") };
        format!("{:?}", Vec::from_iter((self.rng.u8(2..8)..).step_by(2).take(self.rng.u8(count).into()).map(address)))
    }

    pub(super) fn per_host(&mut self) -> String {
        let hosts = self.pick(&[
            "network: 10.0.0.0/30",
            "network: 10.0.8.0/29",
            "network: 10.0.0.0/27",
            "network: 10.0.8.0/22, prefix: 24",
            "network: [10.0.0.2/31, \"fd00:a::/63\"], prefix: 64",
        ]);
        if self.rng.bool() { format!("{{{hosts}}}") } else { format!("{{{hosts}, ceil: {}%}}", self.rng.u8(30..100)) }
    }
}
