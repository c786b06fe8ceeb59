//! Classes get the rates that their policy promises, measured where the frames arrive.

use crate::support::*;

const TOLERANCE_PERCENT: f64 = 3.0;

/// A class, the destination port of its traffic, and its rate in kbit.
type Share<'a> = (&'a str, u16, f64);

#[track_caller]
fn assert_rates(scene: &str, recording: &Recording, expected: &[Share]) {
    for (class, port, kbit) in expected {
        let rate = recording.rate(|frame| frame.destination.port() == *port);
        let what = format!("{scene}, {class}, bit/s");
        assert_within(&what, rate, kbit * KBIT, TOLERANCE_PERCENT);
    }
}

fn udp_flood(site: &Site, family: Family, port: u16, rate: f64) -> Flood {
    let packet = Packet::udp((family.lan(), port), (family.unanswering(), port));
    Flood::start(&site.lan, &packet.ip_length(1500), rate)
}

mod host_and_lab {
    use super::*;

    #[test]
    #[ignore]
    fn first_contact_holds_port_80_to_200_kbit() {
        let site = Site::direct();
        // One offloaded packet can last seconds at this rate, too coarse for a short window.
        site.gateway.ip("link set wan0 gso_max_segs 1");
        site.gateway.apply(&example("first-contact"));
        for family in FAMILIES {
            let download = |port| TcpFlow::download(&site.far, family.far(), &site.gateway, (family.wan(), port));
            let _flows = [download(80), download(81)];
            sleep(2.0);
            let recording = site.record_uplink(6.0);
            for (port, kbit) in [(80, 200.0), (81, 824.0)] {
                let rate = recording.rate(|frame| frame.source.port() == port);
                let what = format!("{family:?}, from port {port}, bit/s");
                assert_within(&what, rate, kbit * KBIT, TOLERANCE_PERCENT);
            }
        }
    }
}

#[test]
#[ignore]
fn first_contact_holds_with_offloads_on_as_iperf3_sees_it() {
    const PAYLOAD_SHARE: f64 = 1448.0 / 1514.0;
    let site = Site::direct();
    site.gateway.apply(&example("first-contact"));
    let server = (Family::V4.wan(), 80);
    let options = "--reverse --omit 10 --time 120 --length 1448 -i 0";
    let goodput = Iperf::start(&site.far, &site.gateway, server, options).goodput();
    let expected = 200.0 * KBIT * PAYLOAD_SHARE;
    assert_within("goodput, bit/s", goodput, expected, TOLERANCE_PERCENT);
}

/// Saturates the named classes of home-dsl.yaml, and requires these rates in kbit.
fn load_home_dsl(site: &Site, family: Family, scene: &str, expected: &[(&str, f64)]) {
    let (mut floods, mut flows, mut rates) = (Vec::new(), Vec::new(), Vec::new());
    for &(class, kbit) in expected {
        let port = match class {
            "acks" => 7000,
            "interactive" => 7001,
            "other" => 7002,
            "ssh" => 22,
            "http" => 443,
            _ => unreachable!(),
        };
        let too_much = kbit * KBIT * 1.3;
        match class {
            "acks" => {
                let ack = Packet::tcp((family.lan(), port), (family.unanswering(), port), ACK);
                floods.push(Flood::start(&site.lan, &ack.tcp_options(40), too_much));
            }
            "interactive" => floods.push(udp_flood(site, family, port, too_much)),
            _ => {
                let to = (family.far(), port);
                flows.push(TcpFlow::upload(&site.lan, family.lan(), &site.far, to));
            }
        }
        rates.push((class, port, kbit));
    }
    sleep(2.0);
    let scene = format!("{family:?}, {scene}");
    assert_rates(&scene, &site.record_uplink(6.0), &rates);
    drop((floods, flows));
    // Lets the queues drain before the next scene.
    sleep(5.0);
}

#[test]
#[ignore]
fn home_dsl_gives_each_saturated_class_its_rate() {
    let site = Site::direct();
    site.gateway.apply(&example("home-dsl"));
    let rates = [("acks", 320.0), ("interactive", 160.0), ("other", 160.0), ("ssh", 160.0), ("http", 800.0)];
    for family in FAMILIES {
        load_home_dsl(&site, family, "all five", &rates);
    }
}

#[test]
#[ignore]
fn home_dsl_lends_spare_bandwidth_by_prio_up_to_ceil() {
    let site = Site::direct();
    site.gateway.apply(&example("home-dsl"));
    for family in FAMILIES {
        let by_prio = [("ssh", 640.0), ("http", 800.0), ("other", 160.0)];
        load_home_dsl(&site, family, "prio", &by_prio);
        let by_ceil = [("ssh", 1120.0), ("other", 480.0)];
        load_home_dsl(&site, family, "ceil", &by_ceil);
    }
}

#[test]
#[ignore]
fn two_levels_guarantee_and_lend_within_their_parent() {
    let scenes: [(&str, &[Share]); 3] = [
        ("all four", &[("c2", 5202, 2000.0), ("c4", 5204, 10_000.0), ("c5", 5205, 5000.0), ("c6", 5206, 13_000.0)]),
        ("c3's ceil, shared two to one", &[("c4", 5204, 28e3 * 2.0 / 3.0), ("c5", 5205, 28e3 / 3.0)]),
        ("c3's spare stays inside it", &[("c2", 5202, 2000.0), ("c5", 5205, 28_000.0)]),
    ];
    let site = Site::direct();
    site.gateway.apply(&example("htb-two-levels"));
    for family in FAMILIES {
        for (scene, expected) in scenes {
            let floods: Vec<_> =
                expected.iter().map(|(_, port, kbit)| udp_flood(&site, family, *port, kbit * KBIT * 1.2)).collect();
            sleep(0.2);
            let scene = format!("{family:?}, {scene}");
            assert_rates(&scene, &site.record_uplink(0.5), expected);
            drop(floods);
            sleep(1.0);
        }
    }
}

#[test]
#[ignore]
fn a_separate_class_takes_nothing_from_the_link() {
    let site = Site::direct();
    site.gateway.apply(
        "interface: wan0
uplink:
  rate: 1mbit
  classes:
    - {name: nearby, separate: true, rate: 3mbit, match: [{dport: 2049}]}
    - {name: remote}",
    );
    let expected = [("nearby", 2049, 3000.0), ("remote", 9, 1000.0)];
    let _floods = expected.map(|(_, port, _)| udp_flood(&site, Family::V4, port, 4.0 * MBIT));
    sleep(0.5);
    assert_rates("both saturated", &site.record_uplink(1.5), &expected);
}
