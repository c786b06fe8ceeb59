//! For each match key: packets that hit it, and packets that only just miss it.

use crate::support::*;

pub struct Case {
    pub class: &'static str,
    pub entry: &'static str,
    pub hits: Vec<Packet>,
    pub misses: Vec<Packet>,
}

/// No packet of one case satisfies the entry of another, so that they can share a policy.
pub fn cases(family: Family) -> Vec<Case> {
    let (lan, far) = (family.lan(), family.far());
    let at = |v4, v6| family.address(v4, v6);
    let udp = |sport, dport| Packet::udp((lan, sport), (far, dport));
    let segment = |flags| Packet::tcp((lan, 40000), (far, 40001), flags);
    let flagged = |flags| Packet::tcp((lan, 40000), (far, 6400), flags);
    let tcp = |sport, dport| Packet::tcp((lan, sport), (far, dport), ACK).payload(10);
    let other = |protocol, dport| Packet::new(protocol, (lan, 0), (far, dport));
    let from = |source| Packet::udp((source, 40002), (far, 40001));
    let to = |destination| Packet::udp((lan, 40000), (destination, 40001));
    let plain = || udp(40000, 40001);
    let case = |class, entry, hits: &[Packet], misses: &[Packet]| Case {
        class,
        entry,
        hits: hits.to_vec(),
        misses: misses.to_vec(),
    };
    const DCCP: u8 = 33;
    const SCTP: u8 = 132;

    vec![
        case("proto-tcp", "proto: tcp, dport: 1001", &[tcp(1, 1001)], &[udp(1, 1001)]),
        case("proto-udp", "proto: udp, dport: 1002", &[udp(1, 1002)], &[tcp(1, 1002)]),
        case("proto-icmp", "proto: icmp", &[Packet::echo_request(lan, far)], &[other(family.pick(2, 57), 0)]),
        case("proto-list", "proto: [gre, esp]", &[other(47, 0), other(50, 0)], &[other(48, 0)]),
        case("proto-number", "proto: 253", &[other(253, 0)], &[other(254, 0)]),
        case("proto-sctp", "proto: sctp, dport: 1003", &[other(SCTP, 1003)], &[other(SCTP, 1004), udp(1, 1003)]),
        case("src", "src: [10.0.0.3, 'fd00:a::3']", &[from(family.guest())], &[from(lan)]),
        case(
            "src-prefix",
            "src: [10.0.0.16/30, 'fd00:a::10/126']",
            &[from(at("10.0.0.16", "fd00:a::10")), from(at("10.0.0.19", "fd00:a::13"))],
            &[from(at("10.0.0.15", "fd00:a::f")), from(at("10.0.0.20", "fd00:a::14"))],
        ),
        case(
            "dst",
            "dst: [198.18.3.0/24, 'fd00:e::/64']",
            &[to(at("198.18.3.254", "fd00:e::ffff"))],
            &[to(at("198.18.4.0", "fd00:e:0:1::")), from(at("198.18.3.1", "fd00:e::1"))],
        ),
        case(
            "host",
            "host: [10.0.0.9, 'fd00:a::9', 198.18.5.5, 'fd00:f::5']",
            &[from(at("10.0.0.9", "fd00:a::9")), to(at("198.18.5.5", "fd00:f::5"))],
            &[from(at("10.0.0.8", "fd00:a::8")), to(at("198.18.5.4", "fd00:f::4"))],
        ),
        case(
            "src-range",
            "src: [10.0.0.101-10.0.0.150, 'fd00:a::101-fd00:a::150']",
            &[from(at("10.0.0.101", "fd00:a::101")), from(at("10.0.0.150", "fd00:a::150"))],
            &[from(at("10.0.0.100", "fd00:a::100")), from(at("10.0.0.151", "fd00:a::151"))],
        ),
        case(
            "host-part",
            "src: '::ab:cd/::ffff:ffff:ffff:ffff'",
            family.pick(&[], &["fd00:a::ab:cd", "2001:db8:7::ab:cd"].map(|own| from(at("0.0.0.0", own)))),
            &[from(at("10.0.0.205", "fd00:a::1:0:ab:cd")), to(at("198.18.7.7", "fd00:7::ab:cd"))],
        ),
        case(
            "set",
            "dst: listed",
            &[to(at("198.18.10.255", "fd00:10::1")), to(at("198.18.11.7", "fd00:10::2"))],
            &[to(at("198.18.11.8", "fd00:11::1"))],
        ),
        case("mac", "mac: ['02:00:00:00:00:07', '02:00:00:00:0c:01'], dport: 6500", &[udp(1, 6500)], &[]),
        case("mac-elsewhere", "mac: '02:00:00:00:0c:02'", &[], &[plain()]),
        case(
            "not-address",
            "dport: 7000, not: {dst: [198.18.6.0/24, 198.18.8.1-198.18.8.5, 'fd00:6::/64']}",
            &[Packet::udp((lan, 1), (at("198.18.8.6", "fd00:7::1"), 7000)), tcp(1, 7000)],
            &[Packet::udp((lan, 1), (at("198.18.8.5", "fd00:6::1"), 7000))],
        ),
        case("not-both", "dport: 7002, not: {proto: udp, sport: 7}", &[udp(8, 7002), tcp(7, 7002)], &[udp(7, 7002)]),
        case(
            "not-either",
            "dport: 7004, not: [{dscp: [cs2, cs3]}, {length: 200-210}, {user: 4242}, {from: lan2}]",
            &[udp(1, 7004), udp(1, 7004).ip_length(211)],
            &[udp(1, 7004).tos(24 << 2), udp(1, 7004).ip_length(210)],
        ),
        case(
            "not-a-port",
            "dst: [198.18.9.9, 'fd00:9::9'], not: {dport: 40001}",
            &[Packet::new(252, (lan, 0), (at("198.18.9.9", "fd00:9::9"), 0))],
            &[to(at("198.18.9.9", "fd00:9::9"))],
        ),
        case(
            "not-port",
            "length: 600, not: {port: 443}",
            &[udp(1, 2).ip_length(600)],
            &[udp(1, 443).ip_length(600), udp(443, 1).ip_length(600)],
        ),
        case(
            "not-host",
            "dport: 7008, not: {host: [10.0.0.77, 'fd00:a::77']}",
            &[udp(1, 7008)],
            &[Packet::udp((at("10.0.0.77", "fd00:a::77"), 1), (far, 7008))],
        ),
        case(
            "not-not",
            "dport: 7006, not: {sport: 1-100, not: {sport: 50}}",
            &[udp(50, 7006), udp(101, 7006)],
            &[udp(49, 7006)],
        ),
        case("sport", "sport: 2000", &[udp(2000, 1), tcp(2000, 1)], &[udp(2001, 1), udp(1, 2000)]),
        case(
            "dport-range",
            "dport: 3000-3010",
            &[udp(1, 3000), tcp(1, 3010)],
            &[udp(1, 2999), tcp(1, 3011), udp(3000, 1), other(DCCP, 3000)],
        ),
        case("dport-name", "dport: ssh", &[tcp(1, 22)], &[tcp(1, 23)]),
        // More than one multiport match can hold.
        case(
            "dport-list",
            "dport: [4000, 4002, 4004, 4006, 4008, 4010, 4012, 4014, 4016, 4018, 4020, 4022, \
             4024, 4026, 4028-4030, 4032, 4034]",
            &[udp(1, 4000), udp(1, 4029), tcp(1, 4034)],
            &[udp(1, 4001), tcp(1, 4033)],
        ),
        case("port", "port: 5000", &[udp(5000, 1), udp(1, 5000), tcp(5000, 1), tcp(1, 5000)], &[udp(4999, 5001)]),
        case(
            "both-ports",
            "sport: [5100, 5102], dport: [5200, 5202]",
            &[udp(5100, 5202)],
            &[udp(5100, 5201), udp(5101, 5202), udp(5202, 5100)],
        ),
        case(
            "family-ipv4",
            "family: ipv4, dport: 6004",
            family.pick(&[udp(1, 6004)], &[]),
            family.pick(&[], &[udp(1, 6004)]),
        ),
        case(
            "family-ipv6",
            "family: ipv6, dport: 6006",
            family.pick(&[], &[udp(1, 6006)]),
            family.pick(&[udp(1, 6006)], &[]),
        ),
        case("from", "from: lan0, dport: 6100", &[udp(1, 6100)], &[]),
        case("from-elsewhere", "from: lan1", &[], &[plain()]),
        case(
            "dscp-name",
            "dscp: ef",
            &[plain().tos(46 << 2), plain().tos(46 << 2 | 3)],
            &[plain().tos(47 << 2), plain().tos(46)],
        ),
        case("dscp-number", "dscp: 9", &[plain().tos(9 << 2 | 1)], &[plain().tos(8 << 2)]),
        case("length", "length: 300", &[plain().ip_length(300)], &[plain().ip_length(299), plain().ip_length(301)]),
        case(
            "length-range",
            "length: 400-500",
            &[plain().ip_length(400), plain().ip_length(500)],
            &[plain().ip_length(399), plain().ip_length(501)],
        ),
        case("tcp-syn-ack", "tcp: syn-ack, dport: 6400", &[flagged(SYN | ACK)], &[flagged(ACK).payload(1)]),
        case("tcp-fin", "tcp: fin, dport: 6400", &[flagged(FIN | ACK), flagged(FIN)], &[flagged(PSH | ACK).payload(1)]),
        case("tcp-rst", "tcp: rst, dport: 6400", &[flagged(RST), flagged(RST | ACK)], &[segment(RST)]),
        case("tcp-syn", "tcp: syn", &[segment(SYN), segment(SYN | ACK), flagged(SYN)], &[segment(FIN | ACK)]),
        case(
            "tcp-ack",
            "tcp: ack",
            &[0, 12, 40].map(|options| segment(ACK).tcp_options(options)),
            &[
                segment(ACK).payload(1),
                segment(ACK).payload(12),
                segment(ACK | PSH).tcp_options(12).payload(1),
                segment(ACK | RST),
            ],
        ),
        // An earlier class wins, though a later one names the port more narrowly.
        case("earlier", "dport: 6200-6201", &[udp(1, 6201)], &[]),
        case("later", "dport: [6201, 6203]", &[udp(1, 6203)], &[udp(1, 6202)]),
        // The packets of these two need a socket or a history; see the parent module.
        case("user", "user: 4242", &[], &[]),
        case("conn-bytes", "conn_bytes: 10000, dport: 6300", &[], &[]),
    ]
}
