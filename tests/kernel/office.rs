//! examples/busy-office.yaml, with a real resolver; DSCPs; and published ports.

use crate::support::*;

const EF: u8 = 46;
const CS1: u8 = 8;
const AF41: u8 = 34;
const ECT: u8 = 2;

/// A guest network and a child's device beside the LAN host, whose own address is no child's.
pub fn office() -> (Site, [Namespace; 2]) {
    let (site, others) = (Site::direct(), ["guest", "child"].map(Namespace::new));
    site.lan.ip("link set host0 address 02:00:00:00:00:99");
    site.gateway.ip("neigh flush dev lan0");
    for (number, (host, device)) in (1..).zip(others.iter().zip(["guest0", "lan1"])) {
        site.gateway.ip(&format!(
            "link add {device} up type veth peer name host0 address 02:00:00:00:0c:0{number} netns {}
             addr add 10.0.{number}.1/24 dev {device}
             addr add fd00:{number}::1/64 dev {device} nodad",
            host.name()
        ));
        host.ip(&format!(
            "link set host0 up
             addr add 10.0.{number}.2/24 dev host0
             addr add fd00:{number}::2/64 dev host0 nodad
             route add default via 10.0.{number}.1
             route add default via fd00:{number}::1"
        ));
        site.far.ip(&format!("route add fd00:{number}::/64 via fd00:b::2"));
    }
    site.far.ip("addr add 198.18.2.7/32 dev host0
                 addr add fd00:d::7/128 dev host0 nodad
                 addr add 172.16.0.9/32 dev host0
                 addr add fd00:17::9/128 dev host0 nodad");
    site.silence_neighbours();
    (site, others)
}

/// The far host answers for video.test, and the gateway asks only that.
pub fn resolvers(site: &Site, lines: &str) -> [Background; 2] {
    let start = |host: &Namespace, address: &str, lines: &str| {
        let usual = "no-resolv\nno-hosts\nbind-interfaces\nuser=root\npid-file=\nlog-facility=-";
        let file = host.write("dnsmasq.conf", &format!("{usual}\nlisten-address={address}\n{lines}"));
        let server = host.spawn(&format!("dnsmasq --keep-in-foreground --conf-file={file}"));
        wait_until("dnsmasq listens", || host.run("ss -Hlun").contains(&format!("{address}:53")));
        server
    };
    [
        start(&site.far, "198.18.2.2", "address=/video.test/198.18.2.7\naddress=/video.test/fd00:d::7"),
        start(&site.gateway, "10.0.0.1", &format!("server=198.18.2.2\n{lines}")),
    ]
}

/// Asks for both addresses of www.video.test.
pub fn look_up_video(site: &Site) {
    let socket = site.lan.udp_socket((Family::V4.lan(), 0));
    socket.set_read_timeout(Some(seconds(10.0))).unwrap();
    for kind in [1, 28] {
        let question = [b"id\x01\0\0\x01\0\0\0\0\0\0\x03www\x05video\x04test\0\0", &[kind, 0, 1][..]].concat();
        socket.send_to(&question, "10.0.0.1:53").unwrap();
        let mut answer = [0; 512];
        socket.recv(&mut answer).unwrap();
        assert_eq!(answer[7], 1, "one address");
    }
}

/// The TOS bytes that the far host and the client see.
fn tos_at_both_ends(site: &Site, client: &Namespace, activity: impl FnOnce()) -> [Vec<u8>; 2] {
    let mut at_client = None;
    let far = site.far.record("host0", || at_client = Some(client.record("host0", activity)));
    [far, at_client.unwrap()].map(|seen| seen.frames.iter().filter(|it| it.protocol == UDP).map(|it| it.tos).collect())
}

fn the_busy_office_under(firewall: &str) {
    let (site, [guest, child]) = office();
    let policy = format!("{}firewall: {firewall}\n", example("busy-office"));
    let said = site.gateway.apply(&policy).stderr;
    assert!(!said.contains("warning"), "{said}");
    let _resolvers = resolvers(&site, &site.gateway.qosctl_with("compile --format dnsmasq", &policy).success());
    look_up_video(&site);

    let mut meters = BothWays::of(&site.gateway);
    for family in FAMILIES {
        let at = |v4, v6| family.address(v4, v6);
        let (far, video, branch) = (family.far(), at("198.18.2.7", "fd00:d::7"), at("172.16.0.9", "fd00:17::9"));
        let (desk, nas) = ((&site.lan, family.lan()), (&site.lan, family.guest()));
        let (guest, child) = ((&guest, at("10.0.1.2", "fd00:1::2")), (&child, at("10.0.2.2", "fd00:2::2")));
        for (from, to, words, class, dscp) in [
            (desk, (far, 5060), "", "calls", EF),
            (guest, (far, 8805), "from=guest0", "calls", EF),
            (guest, (video, 443), "from=guest0", "guests", 0),
            (child, (video, 443), "mac=02:00:00:00:0c:02", "children", 0),
            (desk, (video, 443), "dst=video", "video", 0),
            (nas, (far, 873), "", "backup", CS1),
            (nas, (branch, 873), "", "other", 0),
            (desk, (far, 443), "", "other", 0),
        ] {
            let what = format!("{firewall}: {} to {to:?}", from.1);
            let talk = Conversation::new(&site, from, to).with_tos(AF41 << 2 | ECT);
            for _ in ["the first packets", "later ones"] {
                let mut classes = Default::default();
                let seen = tos_at_both_ends(&site, from.0, || classes = meters.classes_of(|| talk.exchange()));
                assert_eq!(classes, [class; 2], "{what}");
                assert_eq!(seen, [[dscp << 2 | ECT]; 2], "{what}");
            }
            let end = if words.starts_with("dst") { String::new() } else { format!("dst={}", to.0) };
            let file = site.gateway.path("policy.yaml");
            let question = format!("explain {} proto=udp src={} {end} dport={} {words}", file.display(), from.1, to.1);
            if family == Family::V6 {
                assert_eq!(site.gateway.qosctl(&format!("{question} --format json")).json()["class"], class, "{what}");
            }
        }
    }
    site.gateway.qosctl_with("diff", &policy).expect_code(0);
    site.gateway.qosctl_with("diff", &site.gateway.qosctl("import wan0").success()).expect_code(0);
}

#[test]
#[ignore]
fn the_busy_office_under_iptables() {
    the_busy_office_under("iptables");
}

#[test]
#[ignore]
fn the_busy_office_under_nftables() {
    the_busy_office_under("nftables");
}

#[test]
#[ignore]
fn a_match_sees_the_dscp_from_before_the_class_set_its_own() {
    for (firewall, more) in [("iptables", ""), ("nftables", ""), ("nftables", ", via: lan0")] {
        let site = Site::direct();
        site.silence_neighbours();
        site.gateway.apply(&format!(
            "interface: wan0
firewall: {firewall}
uplink:
  rate: 10mbit
  classes:
    - {{name: demoted, set_dscp: cs1, down: {{set_dscp: ef}}, match: [{{dscp: af41}}]}}
    - {{name: promoted, set_dscp: af41, match: [{{dscp: [cs1, ef]}}]}}
    - {{name: rest}}
downlink: {{rate: 10mbit, mirror: true{more}}}"
        ));
        let mut meters = BothWays::of(&site.gateway);
        for family in FAMILIES {
            for (sent, class, seen) in [(AF41, "demoted", [CS1, EF]), (CS1, "promoted", [AF41; 2]), (9, "rest", [9; 2])]
            {
                let talk = Conversation::new(&site, (&site.lan, family.lan()), (family.far(), 0)).with_tos(sent << 2);
                let mut classes = Default::default();
                let found = tos_at_both_ends(&site, &site.lan, || classes = meters.classes_of(|| talk.exchange()));
                assert_eq!(
                    (classes, found),
                    ([class; 2].map(String::from), seen.map(|dscp| vec![dscp << 2])),
                    "{firewall}{more}"
                );
            }
        }
    }
}

#[test]
#[ignore]
fn a_published_port_goes_by_the_number_inside() {
    for firewall in FIREWALLS {
        let site = Site::direct();
        site.silence_neighbours();
        site.gateway.run("iptables -t nat -A PREROUTING -i wan0 -p udp --dport 2222 -j DNAT --to 10.0.0.3:22");
        site.gateway.apply(&format!(
            "interface: wan0
firewall: {firewall}
uplink:
  rate: 10mbit
  classes: [{{name: outside, match: [{{sport: 2222}}]}}, {{name: inside, match: [{{sport: 22}}]}}, {{name: rest}}]
downlink: {{rate: 10mbit, mirror: true}}"
        ));
        let (client, server) =
            (site.far.udp_socket((Family::V4.far(), 0)), site.lan.udp_socket((Family::V4.guest(), 22)));
        let (talk, published) = (Conversation::between(client, server), (Family::V4.wan(), 2222).into());
        talk.exchange_at(published);
        assert_eq!(BothWays::of(&site.gateway).classes_of(|| talk.exchange_at(published)), ["inside"; 2], "{firewall}");
    }
}
