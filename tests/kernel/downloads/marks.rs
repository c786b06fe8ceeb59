//! The connection mark chooses a download's class, and disturbs nobody else's use of marks.

use super::deliver;
use crate::support::*;
use std::io::{Read, Write};

fn policy(firewall: &str) -> String {
    format!(
        "interface: wan0
firewall: {firewall}
downlink:
  rate: 10mbit
  classes:
    - {{name: guest, match: [{{dst: [10.0.0.3, 'fd00:a::3']}}]}}
    - {{name: camera, match: [{{dst: [10.0.0.2, 'fd00:a::2'], dport: 5000-5099}}]}}
    - {{name: web, match: [{{sport: 443}}]}}
    - {{name: other}}"
    )
}

/// The gateway forwards ports 15000 and up to the LAN host, and has a neighbour that uses marks.
/// Any mark at all on an arriving packet, or the loss of the neighbour's bit, drops the packet.
fn site() -> Site {
    let site = Site::direct();
    site.gateway.feed(
        "nft -f -",
        "table inet neighbour {
           chain ports { type nat hook prerouting priority -100;
             meta l4proto { tcp, udp } dnat ip to 10.0.0.2 : th dport map {
               15001 : 5001, 15002 : 5002, 15011 : 5011, 15012 : 5012 }; }
           chain early { type filter hook prerouting priority -190;
             iifname wan0 meta mark != 0 drop
             ct state new ct status & confirmed == 0 ct mark set 0x40
             udp dport 666 meta mark set 0x7; }
           chain late { type filter hook postrouting priority 200; ct mark & 0xff == 0 meta l4proto { tcp, udp } drop; }
         }",
    );
    let rules = ["fwmark 0x7 blackhole", "fwmark 0x40/0x40 blackhole", "not fwmark 0/0xff000000 blackhole"];
    for family in ["-4", "-6"] {
        let commands = rules.map(|rule| format!("rule add {rule}\n")).concat();
        site.gateway.feed(&format!("ip {family} -batch -"), &commands);
    }
    site.silence_neighbours();
    site
}

/// `round` gives each call ports, and so connections, of its own.
fn assert_downloads_find_their_class(site: &Site, round: u16) {
    let mut meter = site.gateway.meter("downlink");
    for family in FAMILIES {
        let first_replies = [
            (family.guest(), 4000, 443, "guest"),
            (family.lan(), 5050, 443, "camera"),
            (family.lan(), 4100, 443, "web"),
        ];
        for (host, own_port, far_port, class) in first_replies.into_iter().chain([(family.lan(), 4200, 80, "other")]) {
            let client = site.lan.udp_socket((host, own_port + round));
            let server = site.far.udp_socket((family.far(), far_port));
            let outside = deliver(&client, (family.far(), far_port), &server);
            assert_eq!(outside.ip(), family.pick(family.wan(), host));
            for _ in 0..2 {
                let found = meter.class_of(|| assert_eq!(deliver(&server, outside, &client).port(), far_port));
                assert_eq!(found, class, "a reply to {host}");
            }
        }

        let from_outside = |port: u16| family.pick((family.wan(), port + 10_000), (family.lan(), port));
        let stream = site.far.udp_socket((family.far(), 0));
        let viewer = site.lan.udp_socket((family.lan(), 5001 + round));
        let classes = [(); 3].map(|()| meter.class_of(|| _ = deliver(&stream, from_outside(5001 + round), &viewer)));
        let first = family.pick("other", "camera");
        assert_eq!(classes, [first, "camera", "camera"], "a one-way stream in {family:?}");

        let listener = site.lan.enter(|| std::net::TcpListener::bind((family.lan(), 5011 + round))).unwrap();
        let mut ends = None;
        let packets = meter.packets_during(|| {
            let mut client = site.far.enter(|| std::net::TcpStream::connect(from_outside(5011 + round))).unwrap();
            let mut server = listener.accept().unwrap().0;
            client.write_all(b"?").and_then(|()| server.read_exact(&mut [0])).unwrap();
            ends = Some((client, server));
        });
        let expected = family.pick([("other".into(), 1), ("camera".into(), 2)].into(), [("camera".into(), 3)].into());
        assert_eq!(packets, expected, "TCP from outside in {family:?}");
        drop(ends);
        sleep(0.1);

        let (client, server) = (site.lan.udp_socket((family.lan(), 0)), site.far.udp_socket((family.far(), 666)));
        let outside = site.far.udp_socket((family.far(), 0));
        let inside = site.lan.udp_socket((family.lan(), 666));
        for (from, to) in [(&client, &server), (&outside, &inside)].into_iter().take(family.pick(1, 2)) {
            to.set_read_timeout(Some(seconds(0.1))).unwrap();
            from.send_to(b"?", to.local_addr().unwrap()).unwrap();
            assert!(to.recv(&mut [0]).is_err(), "the neighbour's own mark no longer chooses a route");
        }
    }
}

mod both_labs {
    use super::*;

    #[test]
    #[ignore]
    fn downloads_are_classified_behind_nat_beside_policy_routing() {
        let site = site();
        for (round, firewall) in (0..).zip(["nftables", "iptables"]) {
            site.gateway.apply(&policy(firewall));
            assert_downloads_find_their_class(&site, round);
        }
    }
}

#[test]
#[ignore]
fn a_kernel_without_either_action_shapes_only_a_classless_downlink() {
    let _hidden = HiddenModules::new(&["act_ctinfo", "act_connmark"]);
    let bundle = Bundle::new(1, 0);
    bundle.qosctl_with("apply", &["downlink: {rate: 1mbit}"]).expect_code(0);
    let refusal = bundle.gateway.qosctl_with("apply", &policy("nftables")).expect_code(2).stderr;
    assert!(refusal.contains("act_ctinfo or act_connmark") && refusal.contains("`via`"), "{refusal}");
    let rates = packet_rates(&[bundle.download(0, Family::V4, 9, 986, 1.5 * MBIT)], 0.2, 0.5);
    assert_within("classless downlink, kbit/s", rates[0] * 8.0, 1000.0, 3.0);
}

mod long {
    use super::*;

    #[test]
    #[ignore]
    fn connmark_stands_in_for_ctinfo() {
        let _hidden = HiddenModules::new(&["act_ctinfo"]);
        let site = site();
        site.gateway.apply(&policy("nftables"));
        assert!(site.gateway.run("tc filter show dev wan0 ingress").contains("connmark"));
        assert_downloads_find_their_class(&site, 0);
    }
}
