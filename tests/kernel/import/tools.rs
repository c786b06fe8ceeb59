//! Set-ups made by Debian's fireqos and wondershaper packages, which run only in the lab.

use super::probes::{Probe, migrate, quiet_site, tcp, udp};
use crate::support::Family::{V4, V6};
use crate::support::*;

#[test]
#[ignore]
fn fireqos_in_both_directions() {
    let site = quiet_site();
    let config = site.gateway.write(
        "fireqos.conf",
        "interface46 wan0 up output rate 10mbit
           class voice commit 1mbit ceil 3mbit
             match udp dport 5060:5063
           class group office commit 4mbit
             match4 tcp
             class ssh commit 1mbit
               match4 dport 22
           class group end
         interface46 wan0 down input rate 50mbit
           class voice commit 2mbit
             match udp sport 5060\n",
    );
    site.gateway.run(&format!("fireqos {config} start"));
    let packets = [udp(V4, 5060), udp(V6, 5063), udp(V4, 5064), tcp(V4, 22, SYN), tcp(V4, 23, SYN), tcp(V6, 22, SYN)];
    let mut probes = Vec::from(packets.map(Probe::Forwarded));
    probes.extend([Probe::Answer(V4, 5060), Probe::Answer(V6, 5060), Probe::Answer(V4, 53)]);
    migrate(&site, &probes, "wan0-ifb").assert_reached(6);
}

/// The script asks for CBQ, which no kernel of the lab has any more, so only its policer comes up.
#[test]
#[ignore]
fn wondershaper_as_packaged() {
    let host = Namespace::with_wan();
    host.try_run("wondershaper wan0 8000 1000");
    let imported = host.qosctl("import wan0").expect_code(0);
    assert!(imported.stdout.ends_with("interface: wan0\ndownlink:\n  rate: 8mbit\n"), "{}", imported.stdout);
    assert!(imported.stderr.contains("the ingress policer"), "{}", imported.stderr);
}

#[test]
#[ignore]
fn wondershaper_with_htb_in_place_of_cbq() {
    let site = quiet_site();
    let edits = [
        ("cbq avpkt 1000 bandwidth 10mbit", "htb default 20"),
        ("cbq rate", "htb rate"),
        ("allot 1500", ""),
        ("allot 1600", ""),
        ("bounded isolated", ""),
        ("avpkt 1000", ""),
    ];
    let packaged = std::fs::read_to_string("/sbin/wondershaper").unwrap();
    let script = edits.into_iter().fold(packaged, |script, (old, new)| script.replace(old, new));
    site.gateway.run(&format!("sh {} wan0 8000 1000", site.gateway.write("wondershaper", &script)));
    let packets = [
        udp(V4, 53).tos(0x10),
        Packet::echo_request(V4.lan(), V4.unanswering()),
        Packet::udp((V4.lan(), 4666), (V4.unanswering(), 53)),
        Packet::udp((V4.lan(), 4666), (V4.unanswering(), 53)).tos(0x10),
        tcp(V4, 80, SYN),
        tcp(V4, 81, SYN).payload(500),
        udp(V4, 53),
        udp(V6, 53),
    ];
    let migration = migrate(&site, &packets.map(Probe::Forwarded), "");
    migration.assert_reached(3);
    migration.assert_noted("never borrow");
}
