//! The harness itself, checked with plain `tc`, so that a wrong figure elsewhere is qosctl's.

use crate::support::*;

mod everywhere {
    use super::*;

    #[test]
    #[ignore]
    fn capture_meter_and_snapshot_agree_with_a_plain_htb() {
        let site = Site::direct();
        site.silence_neighbours();
        let untouched = site.gateway.snapshot();
        site.gateway.tc("qdisc add dev wan0 root handle 1: htb default 2
             class add dev wan0 parent 1: classid 1:1 htb rate 2mbit burst 15k cburst 15k
             class add dev wan0 parent 1: classid 1:2 htb rate 1mbit
             qdisc add dev wan0 parent 1:1 handle 2: pfifo limit 20
             filter add dev wan0 parent 1: protocol ip u32 match ip dport 9 0xffff flowid 1:1");
        let shaped = site.gateway.tc_snapshot();
        assert_eq!(shaped.matches("dev wan0 parent 1:: ").count(), 5, "{shaped}");

        let names = [("1:1", "discard"), ("1:2", "rest")];
        let mut meter = ClassMeter::new(&site.gateway, "wan0", names);
        let sender = RawSender::new(&site.lan);
        let to_discard = |family: Family| Packet::udp((family.lan(), 1), (family.far(), 9));
        for (family, class) in [(Family::V4, "discard"), (Family::V6, "rest")] {
            let sink = Sink::start(&site.far, (family.far(), 9));
            assert_eq!(meter.class_of(|| sender.send(&to_discard(family))), class);
            wait_until("the packet arrives", || sink.packets() == 1);
        }

        let packet = to_discard(Family::V4).ip_length(1000);
        let flood = Flood::start(&site.lan, &packet, 4.0 * MBIT);
        sleep(0.5);
        let recording = site.record_uplink(2.0);
        let rate = recording.rate(|frame| frame.destination.port() == 9);
        assert_within("UDP, bit/s", rate, 2.0 * MBIT, 3.0);
        drop(flood);

        assert_eq!(site.gateway.tc_snapshot(), shaped);
        site.gateway.tc("qdisc del dev wan0 root");
        site.gateway.snapshot().assert_same(&untouched);
    }
}

#[test]
#[ignore]
fn a_hidden_module_is_missing_until_the_guard_drops() {
    const ADD: &str = "tc qdisc add dev wan0 root sfq";
    let host = Namespace::with_wan();
    let hidden = HiddenModules::new(&["sch_sfq"]);
    host.try_run(ADD).expect_code(2);
    drop(hidden);
    host.run(ADD);
}

mod long {
    use super::*;

    #[test]
    #[ignore]
    fn the_modem_site_has_its_rates_and_delay() {
        const PAYLOAD_SHARE: f64 = 1448.0 / 1514.0;
        let site = Site::with_modem("2mbit", "4mbit", 20);
        for family in FAMILIES {
            let pings = Ping::start(&site.lan, family.far(), 5, 0.05).finish();
            assert_within("round trip, ms", pings.percentile(50), 20.0, 5.0);
        }

        let server = (Family::V4.far(), 5201);
        let upload = Iperf::start(&site.lan, &site.far, server, "--time 3 --omit 2");
        assert_within("up, bit/s", upload.goodput(), 2.0 * MBIT * PAYLOAD_SHARE, 5.0);

        let download = TcpFlow::download(&site.lan, Family::V4.lan(), &site.far, (server.0, 80));
        sleep(0.5);
        let rate = site.record_downlink(1.0).rate(|_| true);
        assert_within("down, bit/s", rate, 4.0 * MBIT, 3.0);
        assert!(download.bytes_received() > 0);
    }
}
