//! A gateway as the first release left it. `release-1` holds that release's records and rules, and its
//! `tc` batch; never regenerate them.

use std::fs;

use crate::support::*;

fn fixture(name: &str) -> String {
    fs::read_to_string(format!("{}/tests/kernel/change/release-1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn as_released(firewall: &str) -> Site {
    let site = Site::direct();
    site.silence_neighbours();
    let host = &site.gateway;
    host.ip("link add qos-wan0 up type ifb");
    host.tc(&fixture("tc.batch"));
    if firewall == "nftables" {
        host.feed("nft -f -", &fixture("nft.rules"));
    } else {
        host.feed("iptables-restore", &fixture("iptables.rules"));
        host.feed("ip6tables-restore", &fixture("ip6tables.rules"));
    }
    fs::create_dir_all(host.records()).unwrap();
    fs::write(host.records().join("generation-1.json"), fixture(&format!("generation-{firewall}.json"))).unwrap();
    site
}

#[test]
#[ignore]
fn it_is_taken_over_with_every_counter_and_its_history() {
    for (firewall, command) in [("iptables", "hook wan0"), ("nftables", "rollback --to 1")] {
        let site = as_released(firewall);
        let (host, policy) = (&site.gateway, format!("{}firewall: {firewall}\n", fixture("policy.yaml")));
        let (phone, exchange) =
            (site.lan.udp_socket((Family::V4.lan(), 0)), site.far.udp_socket((Family::V4.far(), 5060)));
        let call = || {
            phone.send_to(b"hello", (Family::V4.far(), 5060)).unwrap();
            exchange.send_to(b"hello", exchange.recv_from(&mut [0; 9]).unwrap().1).unwrap();
            phone.recv(&mut [0; 9]).unwrap();
        };
        let mut meters = ["uplink", "downlink"].map(|direction| host.meter(direction));
        call();
        let counted = meters.each_mut().map(ClassMeter::read);
        assert_eq!(counted.each_ref().map(|classes| classes["voice"].packets), [1, 1]);

        host.write("config/wan0.yaml", &policy);
        host.qosctl(command).expect_code(0);
        assert_eq!(meters.each_mut().map(ClassMeter::read), counted);
        call();
        assert_eq!(meters.each_mut().map(|meter| meter.read()["voice"].packets), [2, 2]);
        host.assert_runs(&policy);
        assert_eq!(host.history(), ["1 apply"]);

        host.qosctl("clear").expect_code(0);
        let left = host.snapshot();
        assert!(!left.firewall.contains("QOSCTL") && !left.links.contains("qos-"), "{left:?}");
    }
}

/// Design 1 had these defaults for this policy.
#[test]
#[ignore]
fn longer_queues_of_an_earlier_release_are_no_drift_and_take_new_rates() {
    let policy = |[target, depth, limit]: [&str; 3]| {
        format!(
            "{{interface: wan0, uplink: {{rate: 4mbit, classes: [\
             {{name: a, rate: 50kbit, match: [{{dport: 1}}], qdisc: {{kind: fq_codel{target}}}}}, \
             {{name: b, match: [{{dport: 2}}], qdisc: {{kind: sfq{depth}}}}}, \
             {{name: c, qdisc: {{kind: pfifo{limit}}}}}]}}}}"
        )
    };
    let (then, now) =
        (policy([", target: 363360us, interval: 458360us", ", depth: 127", ", limit: 17"]), policy([""; 3]));
    let host = Namespace::with_wan();
    host.apply(&then);
    let path = host.records().join("generation-1.json");
    let record = fs::read_to_string(&path).unwrap().replace(&then, &now);
    let design = format!("\"rule_design\":{}", qosctl::compile::RULE_DESIGN);
    fs::write(&path, &record).unwrap();
    assert!(!host.qosctl("status").stdout.contains("earlier release"));
    host.qosctl("status").expect_to_say("uplink class a");

    fs::write(&path, record.replace(&design, "\"rule_design\":1")).unwrap();
    let assert_no_drift = || {
        let status =
            host.qosctl("status").expect_code(0).expect_to_say("the queues' lengths, which an earlier release");
        assert!(!status.stdout.contains("uplink class"), "{status:?}");
    };
    assert_no_drift();
    host.qosctl("set wan0 rate=8mbit").expect_code(0);
    assert_no_drift();

    host.apply(&now);
    assert_eq!(host.history(), ["1 apply"]);
    assert!(host.tc("qdisc show dev wan0").contains("depth 12 "));
    host.qosctl("set wan0 rate=20mbit").expect_code(0);
    assert!(!host.qosctl("status").expect_to_say("no drift").stdout.contains("earlier release"));
}
