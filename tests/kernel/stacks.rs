//! Classes on a device that the firewall knows by another name, or not at all.

use crate::support::*;

fn policy(interface: &str, entry: &str) -> String {
    format!(
        "interface: {interface}
uplink: {{rate: 100mbit, qdisc: pfifo, classes: [{{name: guest, match: [{entry}]}}, {{name: other}}]}}
"
    )
}

/// A LAN host and a far one in one network, with `lan0` and `wan0` of a bridge between them.
pub fn bridged() -> [Namespace; 3] {
    let [bridge, lan, far] = ["bridge", "lan", "far"].map(Namespace::new);
    bridge.ip("link add br0 up type bridge");
    for (port, host, number) in [("lan0", &lan, 3), ("wan0", &far, 1)] {
        bridge.ip(&format!("link add {port} up master br0 type veth peer name host0 netns {}", host.name()));
        host.ip(&format!(
            "link set host0 up\naddr add 10.0.0.{number}/24 dev host0\naddr add fd00::{number}/64 dev host0"
        ));
    }
    [bridge, lan, far]
}

mod host_and_lab {
    use super::*;

    #[test]
    #[ignore]
    fn frames_that_cross_a_bridge_find_their_class_on_each_port() {
        ["0", "1"].into_iter().for_each(cross_a_bridge);
    }

    fn cross_a_bridge(calls_netfilter: &str) {
        let [bridge, lan, _far] = bridged();
        bridge.try_run("modprobe br_netfilter");
        for tool in ["iptables", "ip6tables"] {
            bridge.sysctl(&format!("net/bridge/bridge-nf-call-{tool}"), calls_netfilter);
        }
        let bare = bridge.snapshot();
        let policy = policy("[lan0, wan0]", "{proto: udp, dport: 9, from: lan0, length: 0-100}");
        bridge.apply(&policy);
        bridge.qosctl_with("diff", &policy).expect_code(0);
        for (from, to) in [("10.0.0.3", "10.0.0.1"), ("fd00::3", "fd00::1")] {
            lan.run(&format!("ping -qc1 -w5 {to}"));
            let socket = lan.udp_socket((from.parse::<std::net::IpAddr>().unwrap(), 0));
            for (size, port) in [(1, 9), (1, 9), (200, 9), (1, 10)] {
                socket.send_to(&vec![0; size], (to, port)).unwrap();
            }
        }
        let guests = bridge.status().into_iter().filter(|class| class.name == "guest");
        assert_eq!(
            Vec::from_iter(guests.map(|class| (class.interface, class.counters.packets))),
            [("lan0".into(), 0), ("wan0".into(), 4)]
        );

        let said = bridge.apply(&(policy + "firewall: iptables")).stderr;
        assert!(said.contains("cross that bridge match no `from`"), "{said}");
        bridge.qosctl("clear").success();
        bridge.snapshot().assert_same(&bare);
        assert_eq!(bridge.run("nft list tables bridge"), "");
    }
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn an_alternative_name_works_as_the_name_does() {
        let site = Site::direct();
        site.silence_neighbours();
        let host = &site.gateway;
        host.ip("link property add dev wan0 altname enx02\nlink property add dev lan0 altname enx03");
        host.write("config/wan.yaml", &(policy("enx02", "{from: enx03}") + &"#\n".repeat(9000)));
        host.qosctl("hook wan0").success();
        let send =
            || RawSender::new(&site.lan).send(&Packet::udp((Family::V4.lan(), 7), (Family::V4.unanswering(), 9)));
        assert_eq!(host.meter("uplink").class_of(send), "guest");
        assert!(host.qosctl("hook enx02").success().contains("No change"));
        host.qosctl("clear enx02").success();
        assert!(!host.tc_snapshot().contains("htb"));
    }
}

#[test]
#[ignore]
fn a_vlan_that_comes_up_after_its_card_gets_the_cards_classes() {
    let host = Namespace::with_wan();
    host.write("config/wan.yaml", &policy("wan0", "{dport: 9}"));
    host.qosctl("hook wan0").success();
    host.ip("link add link wan0 name top0 up type vlan id 7
         addr add 10.0.0.3/24 dev top0
         neigh add 10.0.0.1 lladdr 02:00:00:00:00:01 dev top0");
    assert!(host.qosctl("status").success().contains("has drifted"));
    host.qosctl("hook top0").success();
    let send = || drop(host.udp_socket(([10, 0, 0, 3], 0)).send_to(b"x", "10.0.0.1:9"));
    assert_eq!(host.meter("uplink").class_of(send), "guest");

    // The VLAN's own policy has the last word, whichever came first.
    host.apply(&policy("top0", "{dport: 9}"));
    host.qosctl("hook wan0").success();
    send();
    let guests = host.status().into_iter().filter(|class| class.name == "guest" && class.interface == "top0");
    assert_eq!(guests.map(|class| class.counters.packets).sum::<u64>(), 1);
}
