//! A shaper for each transmit queue.

use std::collections::BTreeMap;

use crate::support::*;

fn policy(queues: &str, hosts: &[u8]) -> String {
    let class = |host: &u8| {
        let addresses = FAMILIES.map(|family| format!("'{}'", Bridge::subscriber(*host, family))).join(", ");
        format!("{{name: h{host}, rate: {host}mbit, ceil: {host}mbit, match: [{{src: [{addresses}]}}]}}, ")
    };
    format!(
        "interface: wan0
uplink: {{rate: 100mbit, queues: {queues}, qdisc: pfifo, classes: [{}{{name: other, rate: 1mbit}}]}}
downlink: {{rate: 100mbit, queues: {queues}, mirror: true, via: lan0}}
",
        String::from_iter(hosts.iter().map(class))
    )
}

fn places(host: &Namespace) -> BTreeMap<(String, String), String> {
    host.status().into_iter().map(|class| ((class.direction, class.name), class.classid)).collect()
}

fn assert_each_in_its_class(bridge: &Bridge, hosts: &[u8]) {
    for direction in ["uplink", "downlink"] {
        let mut meter = bridge.shaper.meter(direction);
        for (host, family) in hosts.iter().flat_map(|host| FAMILIES.map(|family| (*host, family))) {
            let (own, server) = (Bridge::subscriber(host, family), Bridge::server(family));
            let (from, packet) = match direction {
                "uplink" => (&bridge.lan, Packet::udp((own, 9), (server, 9))),
                _ => (&bridge.far, Packet::udp((server, 9), (own, 9))),
            };
            let sender = RawSender::new(from);
            let sent = meter.packets_during(|| (0..20).for_each(|_| sender.send(&packet)));
            assert!(sent.get(&format!("h{host}")) >= Some(&20), "{direction} of {own}: {sent:?}");
        }
    }
}

mod host_and_lab {
    use super::*;

    #[test]
    #[ignore]
    fn packets_find_their_queue_through_edits_and_a_rollback() {
        let bridge = Bridge::new(4);
        let (host, first) = (&bridge.shaper, policy("auto", &[5, 6, 7, 8]));
        let bare = host.snapshot();
        host.apply(&first);
        assert_eq!(host.tc("qdisc show dev wan0").matches("qdisc htb").count(), 4);
        assert_each_in_its_class(&bridge, &[5, 6, 7, 8]);
        host.qosctl_with("diff", &host.qosctl("import wan0").success()).expect_code(0);

        let before = places(host);
        host.apply(&policy("auto", &[9, 5, 6, 7]));
        assert!(places(host).iter().all(|(class, id)| class.1 == "h9" || before[class] == *id));
        let said = host.apply(&policy("2", &[9, 5, 6, 7])).stdout;
        assert!(said.contains("queues 4 → 2"), "{said}");
        assert_each_in_its_class(&bridge, &[5, 9]);
        host.qosctl("rollback --to 1").success();
        assert_eq!(places(host), before);
        host.qosctl("clear").success();
        host.snapshot().assert_same(&bare);
    }

    #[test]
    #[ignore]
    fn the_gateways_own_connections_change_queues_with_their_class() {
        let (host, far) = (Namespace::new("host"), Namespace::new("far"));
        host.ip(&format!("link add wan0 up numtxqueues 4 type veth peer name host0 netns {}", far.name()));
        host.ip("addr add 100.64.0.5/8 dev wan0");
        far.ip("addr add 100.0.0.1/8 dev host0\nlink set host0 up");
        let own = Bridge::subscriber(5, Family::V4);
        let _flow = {
            host.apply("{interface: wan0, uplink: {rate: 5mbit, qdisc: pfifo}}");
            TcpFlow::upload(&host, own, &far, (Bridge::server(Family::V4), 0))
        };
        for others in [&[5, 7][..], &[5, 7, 8]] {
            host.qosctl("clear").success();
            host.apply(policy("4", others).split("downlink").next().unwrap());
            let mut meter = host.meter("uplink");
            wait_until("the connection is in its class", || meter.packets_during(|| sleep(0.2)).get("h5") > Some(&50));
        }
    }
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn others_filters_stay_and_what_is_in_the_way_is_named() {
        let bridge = Bridge::new(4);
        let (host, policy) = (&bridge.shaper, policy("4", &[7, 8]));
        let refusal = |policy: &str| host.qosctl_with("apply", policy).expect_code(2).stderr;
        assert!(refusal(&policy.replace("queues: 4", "queues: 5")).contains("uses 4 of the 5 transmit queues"));
        host.tc("qdisc add dev wan0 ingress");
        assert!(refusal(&policy).contains("plain ingress qdisc"));
        host.tc("qdisc del dev wan0 ingress\nqdisc add dev wan0 clsact\nqdisc add dev lan0 clsact
                 filter add dev wan0 egress prio 1 u32 match u32 0 0 classid 1:1");
        let before = host.snapshot();
        assert!(host.apply(&policy).stderr.contains("egress filter at prio 1"));
        for port in 0..64 {
            let own = (Bridge::subscriber(8, Family::V4), port);
            RawSender::new(&bridge.lan).send(&Packet::udp(own, (Bridge::server(Family::V4), 9)));
        }
        assert!(host.qosctl("doctor").expect_code(1).stdout.contains("miss their transmit queue"));
        host.qosctl("clear").success();
        host.snapshot().assert_same(&before);
    }

    #[test]
    #[ignore]
    fn lost_steering_and_lost_queues_are_drift() {
        let bridge = Bridge::new(4);
        let (host, policy) = (&bridge.shaper, policy("auto", &[5, 6, 7, 8]));
        let bare = host.snapshot();
        host.apply(&policy);
        for (damage, word) in
            [("tc filter del dev wan0 egress", "steering"), ("ethtool -L wan0 tx 2", "transmit queues")]
        {
            host.run(damage);
            let status = host.qosctl("status").success();
            assert!(status.contains("has drifted") && status.contains(word), "{status}");
            host.apply(&policy);
            assert_each_in_its_class(&bridge, &[5, 6, 7, 8]);
        }
        host.run("tc filter del dev lan0 egress");
        host.qosctl("clear").success();
        host.snapshot().assert_same(&bare);
    }

    #[test]
    #[ignore]
    fn a_class_keeps_its_rate_and_the_link_layer() {
        let bridge = Bridge::new(4);
        bridge.shaper.apply(&(policy("4", &[7, 8]) + "link: {overhead: 114}"));
        let packet = Packet::udp((Bridge::subscriber(8, Family::V4), 9), (Bridge::server(Family::V4), 9));
        let _flood = Flood::start(&bridge.lan, &packet.ip_length(386), 12.0 * MBIT);
        sleep(0.5);
        let rate = bridge.far.record("host0", || sleep(2.0)).rate(|_| true);
        assert_within("frames of 400 B that count as 500", rate, 6.4 * MBIT, 3.0);
    }

    #[test]
    #[ignore]
    fn doctor_names_the_one_lock() {
        let bridge = Bridge::new(4);
        let finds = |queues| {
            let fast = policy(queues, &[2, 3]).replace("100mbit", "9gbit").replace("ceil: 2mbit", "ceil: 3gbit");
            let fast = fast.replace("ceil: 3mbit", "ceil: 3gbit").replace("rate: 1mbit", "ceil: 1gbit");
            bridge.shaper.qosctl_with("doctor", &fast).stdout.contains("one-lock")
        };
        assert_eq!(["1", "auto"].map(finds), [true, false]);
    }
}

#[test]
#[ignore]
fn cake_does_without_cake_mq() {
    let bridge = Bridge::new(2);
    let said = bridge.shaper.apply("{interface: wan0, uplink: {rate: 5mbit, scheduler: cake, queues: auto}}").stderr;
    assert!(said.contains("no cake_mq"), "{said}");
    assert!(bridge.shaper.tc("qdisc show dev wan0").starts_with("qdisc cake "));
}

mod newest {
    use super::*;

    #[test]
    #[ignore]
    fn cake_mq_holds_all_queues_to_one_rate() {
        let bridge = Bridge::new(2);
        let (host, bare) = (&bridge.shaper, bridge.shaper.snapshot());
        let policy =
            |rate: u32| format!("{{interface: wan0, uplink: {{rate: {rate}mbit, scheduler: cake, queues: auto}}}}");
        host.apply(&policy(9).replace(", queues: auto", ""));
        host.apply(&policy(9));
        assert!(host.apply(&policy(4)).stdout.contains("9 Mbit → 4 Mbit"));
        assert!(host.tc("qdisc show dev wan0").starts_with("qdisc cake_mq "));
        host.qosctl_with("diff", &host.qosctl("import wan0").success()).expect_code(0);
        let (own, server) = (Bridge::subscriber(1, Family::V4), Bridge::server(Family::V4));
        let _flows = [(); 8].map(|()| TcpFlow::upload(&bridge.lan, own, &bridge.far, (server, 0)));
        sleep(1.0);
        assert_within("bit/s", bridge.far.record("host0", || sleep(3.0)).rate(|_| true), 4.0 * MBIT, 10.0);
        assert!(host.classes("uplink")["default"].counters.bytes > 1_000_000);
        host.qosctl("clear").success();
        host.snapshot().assert_same(&bare);
    }
}
