//! The ifb and the filter that feeds it: shared with others, and never left half there.

mod host {
    use super::super::deliver;
    use crate::support::*;

    const DOWNLINK: &str = "downlink: {rate: 10mbit, qdisc: pfifo}";

    #[track_caller]
    fn assert_carries_both_ways(bundle: &Bundle) {
        for link in 0..bundle.names.len() {
            let near = bundle.gateway.udp_socket((bundle.near_address(link, Family::V4), 7));
            let far = bundle.far.udp_socket((bundle.far_address(link, Family::V4), 7));
            deliver(&near, deliver(&far, near.local_addr().unwrap(), &near), &far);
        }
    }

    #[test]
    #[ignore]
    fn an_existing_ingress_or_clsact_is_shared_and_stays() {
        for (slot, with_filter) in [("ingress", true), ("clsact", true), ("ingress", false), ("clsact", false)] {
            let bundle = Bundle::new(1, 0);
            let host = &bundle.gateway;
            host.tc(&format!("qdisc add dev wan0 {slot}"));
            if with_filter {
                host.tc("filter add dev wan0 ingress protocol ip prio 49152 u32 match ip dport 8 0xffff classid 1:1");
            }
            let before = host.snapshot();
            for policy in [DOWNLINK, "downlink: {rate: 20mbit, qdisc: pfifo}"] {
                bundle.qosctl_with("apply", &[policy]).expect_code(0);
            }
            let during = host.tc_snapshot();
            assert!(before.tc.lines().all(|line| during.contains(line)), "{slot}: {during}");
            let packets = host.meter("downlink").packets_during(|| assert_carries_both_ways(&bundle));
            assert!(packets.contains_key("default"), "{slot}: {packets:?}");
            host.qosctl("clear").expect_code(0);
            host.snapshot().assert_same(&before);
        }
    }

    #[test]
    #[ignore]
    fn a_filter_that_joins_our_ingress_qdisc_outlives_clear() {
        let host = Namespace::with_wan();
        host.apply(&format!("interface: wan0\n{DOWNLINK}"));
        host.tc("filter add dev wan0 ingress protocol ip prio 7 u32 match ip dport 8 0xffff classid 1:1");
        host.qosctl("clear").expect_code(0);
        let filters = host.run("tc filter show dev wan0 ingress");
        assert!(filters.contains("pref 7") && !filters.contains("mirred"), "{filters}");
    }

    /// Stopping at a step with no rollback shows the state that any failure there passes through.
    #[test]
    #[ignore]
    fn no_step_of_any_change_leaves_a_redirect_to_a_dead_ifb() {
        let own = format!("interface: [wan0, wan1]\n{DOWNLINK}");
        let shared = format!("{own}\nshared: true\nuplink: {{rate: 10mbit, qdisc: pfifo}}");
        let uplink = "interface: [wan0, wan1]\nuplink: {rate: 10mbit, qdisc: pfifo}".to_owned();
        let bundle = Bundle::new(2, 0);
        let host = &bundle.gateway;
        let [own, shared, uplink] = [("own", own), ("shared", shared), ("uplink", uplink)]
            .map(|(name, text)| format!("apply {}", host.write(&format!("{name}.yaml"), &text)));
        let clear = "clear".to_owned();

        let changes = [&clear, &own, &shared, &own, &uplink, &shared, &clear];
        for pair in changes.windows(2) {
            for step in 1.. {
                host.qosctl(pair[0]).expect_code(0);
                let mut command = host.command_line(&format!("{QOSCTL} {}", pair[1]));
                let outcome = Outcome::of(command.env("QOSCTL_FAULT", format!("stuck:{step}")), "");
                assert!([0, 3, 4].contains(&outcome.code), "{outcome:?}");
                assert_carries_both_ways(&bundle);
                if outcome.code == 0 {
                    assert!(step > 3, "{outcome:?}");
                    break;
                }
            }
        }
        assert!(!host.link_snapshot().contains("\"q"), "an ifb is left");
    }

    #[test]
    #[ignore]
    fn apply_and_clear_repair_an_ifb_that_was_deleted_or_set_down() {
        let bundle = Bundle::new(2, 0);
        let shared =
            format!("interface: [wan0, wan1]\nshared: true\nuplink: {{rate: 9mbit, qdisc: pfifo}}\n{DOWNLINK}");
        let host = &bundle.gateway;
        let before = host.snapshot();
        for (damage, clears) in [("link set % down", false), ("link delete %", false), ("link delete %", true)] {
            host.apply(&shared);
            host.status().iter().for_each(|class| _ = host.ip(&damage.replace('%', &class.device)));
            (if clears { host.qosctl("clear") } else { host.qosctl_with("apply", &shared) }).expect_code(0);
            assert_carries_both_ways(&bundle);
        }
        host.snapshot().assert_same(&before);
    }

    #[test]
    #[ignore]
    fn any_legal_interface_name_gets_an_ifb_of_its_own() {
        let names = ["enx00e04c680001", "enx00e04c680002", "wan0.100", "pppoe-wan", "wän", "a,b", "-x", "$(w);#'", "0"];
        let host = Namespace::new("host");
        for (index, name) in names.iter().enumerate() {
            let peer = format!("peer{index}");
            let arguments = ["link", "add", "name", name, "type", "veth", "peer", "name", &peer];
            Outcome::of(host.command("ip").args(arguments), "").success();
        }
        let before = host.link_snapshot();
        let policy = format!(
            "interface: {}\n{DOWNLINK}\nuplink: {{rate: 1mbit, qdisc: pfifo, classes: [{{name: a, match: [{{dport: 1}}]}}, \
             {{name: b}}]}}",
            serde_json::to_string(&names).unwrap()
        );
        for firewall in ["iptables", "nftables"] {
            let policy = format!("{policy}\nfirewall: {firewall}");
            host.apply(&policy);
            host.qosctl_with("diff", &policy).expect_code(0);
            assert_eq!(host.run("ip -oneline link show type ifb").lines().count(), names.len());
        }
        host.qosctl("clear").expect_code(0);
        assert_eq!(host.link_snapshot(), before);
    }

    /// The kernel excuses a packet that returns from an ifb from one filter only, the first that matches.
    #[test]
    #[ignore]
    fn a_shared_uplink_works_beside_an_egress_filter() {
        let bundle = Bundle::new(2, 0);
        let host = &bundle.gateway;
        host.tc("qdisc add dev wan0 clsact\nfilter add dev wan0 egress u32 match u32 0 0 classid 1:1");
        host.apply("interface: [wan0, wan1]\nshared: true\nuplink: {rate: 1mbit, qdisc: pfifo}");
        assert_carries_both_ways(&bundle);
    }

    #[test]
    #[ignore]
    fn an_interface_leaves_a_shared_budget_and_the_other_stays_connected() {
        let bundle = Bundle::new(2, 0);
        let host = &bundle.gateway;
        let before = host.snapshot();
        host.apply(&format!(
            "interface: [wan0, wan1]\nshared: true\nuplink: {{rate: 9mbit, qdisc: pfifo}}\n{DOWNLINK}"
        ));
        for interface in ["wan0", "wan1"] {
            host.qosctl(&format!("clear {interface}")).expect_code(0);
            assert_carries_both_ways(&bundle);
        }
        host.snapshot().assert_same(&before);
    }
}
