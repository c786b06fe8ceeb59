//! The example policies and the articles' tests, under real TCP.

use crate::support::*;

/// The share of a full IPv4 frame that is TCP's payload.
const PAYLOAD: f64 = 1448.0 / 1514.0;

/// Requires that share of the rates, and that this percentile of the pings is at most 2.7 ms above the base.
fn assert_office_under_load(settle: f64, duration: f64, percent: usize, share: f64) {
    let site = Site::with_modem("10mbit", "50mbit", 20);
    site.gateway.apply(&example("office"));
    let far = Family::V4.far();
    let base = Ping::start(&site.lan, far, 10, 0.02).finish().percentile(50);

    let uploads = [0, 1, 2, 3].map(|n| TcpFlow::upload(&site.lan, Family::V4.lan(), &site.far, (far, 5201 + n)));
    let downloads = [0, 1, 2, 3].map(|n| TcpFlow::download(&site.lan, Family::V4.lan(), &site.far, (far, 5301 + n)));
    sleep(settle);
    let ping = Ping::start(&site.lan, far, (duration * 50.0) as usize, 0.02);
    let (up, down) = std::thread::scope(|scope| {
        let up = scope.spawn(|| TcpFlow::goodput(&uploads, duration) / MBIT);
        let down = TcpFlow::goodput(&downloads, duration) / MBIT;
        (up.join().unwrap(), down)
    });
    drop((uploads, downloads));
    let pings = ping.finish();
    let [median, p99] = [50, 99].map(|percent| pings.percentile(percent) - base);
    println!("  {up:.2} Mbit up, {down:.2} down; above a base of {base} ms: median {median:.1}, p99 {p99:.1}");
    let delay = pings.percentile(percent) - base;
    assert!(up >= 7.9 * share && down >= 45.0 * share && delay <= 2.7 && pings.lost == 0, "{pings:?}");
}

/// The tail misses the goal in some runs, which the long test shows. Two seconds of TCP vary by a percent.
#[test]
#[ignore]
fn office_keeps_its_rates_and_its_latency_under_load() {
    assert_office_under_load(2.0, 2.0, 50, 0.98);
}

mod long {
    use super::*;

    #[test]
    #[ignore]
    fn office_matches_the_best_peers_p99() {
        assert_office_under_load(4.0, lab_setting("SECONDS", 20) as f64, 99, 1.0);
    }
}

#[test]
#[ignore]
fn office_holds_the_guests_downloads_to_their_ceiling() {
    let site = Site::direct();
    site.gateway.apply(&example("office"));
    for family in FAMILIES {
        let _flow = TcpFlow::download(&site.lan, family.guest(), &site.far, (family.far(), 443));
        sleep(0.3);
        let rate = site.record_downlink(0.7).rate(|frame| frame.destination.ip() == family.guest());
        assert_within(&format!("guest, {family:?}, bit/s"), rate, 9.5 * MBIT, 3.0);
    }
}

#[test]
#[ignore]
fn nfs_over_atm_gives_on_net_traffic_none_of_the_circuit() {
    let site = Site::direct();
    site.gateway.apply(&example("nfs-over-atm"));
    assert!(site.gateway.run("ethtool -k wan0").contains("tcp-segmentation-offload: off"));
    let upload = |to| TcpFlow::upload(&site.gateway, Family::V4.wan(), &site.far, (to, 2049));
    let (campus, on_net) = (upload(Family::V4.far()), upload(Family::V4.next_hop()));
    sleep(0.2);
    let recording = site.record_uplink(0.4);
    drop((campus, on_net));
    for (what, to, rate) in [("campus", Family::V4.far(), 43.0), ("on-net", Family::V4.next_hop(), 100.0)] {
        assert_within(what, recording.rate(|frame| frame.destination.ip() == to), rate * MBIT, 3.0);
    }
}

#[test]
#[ignore]
fn tcp_keeps_its_goodput_while_udp_floods_another_class() {
    let site = Site::direct();
    site.gateway.apply(
        "interface: wan0
firewall: nftables
downlink:
  rate: 11mbit
  classes:
    - {name: tcp, rate: 5mbit, ceil: 5mbit, match: [{proto: tcp}]}
    - {name: udp, rate: 5mbit, ceil: 5mbit, match: [{proto: udp}]}
    - {name: other}",
    );
    let family = Family::V4;
    let flow = [TcpFlow::download(&site.lan, family.lan(), &site.far, (family.far(), 80))];
    sleep(0.3);
    let alone = TcpFlow::goodput(&flow, 1.0);
    assert_within("TCP alone, bit/s", alone, 5.0 * MBIT * PAYLOAD, 3.0);

    let sink = Sink::start(&site.gateway, (family.wan(), 9));
    let flood =
        Flood::start(&site.far, &Packet::udp((family.far(), 9), (family.wan(), 9)).ip_length(1500), 80.0 * MBIT);
    let flooded = TcpFlow::goodput(&flow, 1.0);
    let (delivered, offered) = (sink.packets(), flood.stop());
    let bits = |packets: u64| packets as f64 * 1514.0 * 8.0;
    assert_within("UDP offered, bit", bits(offered), 80.0 * MBIT, 3.0);
    assert_within("UDP delivered, bit", bits(delivered), 5.0 * MBIT, 3.0);
    assert_within("TCP beside the flood, bit/s", flooded, alone, 3.0);
}
